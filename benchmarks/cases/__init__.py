"""The registry. A case is a generator that takes a Bench and yields Figures: list new ones here."""

from __future__ import annotations

from benchmarks.cases import (
    affected,
    children,
    ci,
    cluster,
    edit_loop,
    gpus,
    hygiene,
    import_cost,
    launch,
    overhead,
    page,
    ranks,
    real,
    scale,
    sharing,
    volume,
)
from benchmarks.harness import Case

CASES: dict[str, Case] = {
    "real": real.all_suites,
    "trivial": overhead.trivial,
    "scale": scale.growth,
    "output": volume.output,
    "retries": volume.retries,
    "failures": volume.failures,
    "crashes": overhead.crashes,
    "memory": overhead.memory,
    "import": overhead.idle_import,
    "import-cost": import_cost.accuracy,
    "fixture": overhead.wide_fixture,
    "ranks": ranks.ddp,
    "soak": ranks.soak,
    "children": children.spawned,
    "torchrun": children.torchrun,
    "rerun": edit_loop.rerun,
    "gpus": gpus.packing,
    "host-pids": gpus.host_pids,
    "contexts": gpus.contexts,
    "scheduler": gpus.scheduler,
    "three-runs": sharing.three_runs,
    "one-killed": sharing.one_killed,
    "quick-run": sharing.quick_beside_long,
    "lone-run": sharing.lone_run,
    "waives": ci.waives,
    "merge": ci.merge,
    "shards": ci.shards,
    "page": page.large_run,
    "launch": launch.start_and_stop,
    "auto-map": launch.auto_map,
    "cluster": cluster.ray_nodes,
    "relay": cluster.relay,
    "controller": cluster.controller,
    "hygiene": hygiene.checks,
    "why": hygiene.why,
    "recording": affected.recording,
    "one-edit": affected.one_edit,
    "mutation": affected.mutation,
}

# Pieces of the cases above, which run alone when named.
PARTS: dict[str, Case] = {project.name: project.race for project in real.PROJECTS}
