"""The environment of launched ranks: torchrun's variables, and Paddle's."""

from __future__ import annotations

import re
from pathlib import Path

from pytest_muster.frameworks import threads
from pytest_muster.frameworks.backends import base
from pytest_muster.tools.launch.layout import Layout
from pytest_muster.tools.launch.rendezvous import Rendezvous
from pytest_muster.tools.launch.request import Request

# The caller may itself be a rank of some job.
_OF_ANOTHER_JOB = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)"
    r"|TORCHELASTIC_(USE_AGENT_STORE|ERROR_FILE|RUN_ID)|MUSTER_PLAN"
    r"|PADDLE_(MASTER|NNODES|TRAINER_ID|TRAINERS_NUM|TRAINER_ENDPOINTS|CURRENT_ENDPOINT)"
    r"|PMIX?_RANK|OMPI_COMM_WORLD_RANK"
)


def shared(request: Request, layout: Layout) -> dict[str, str]:
    """What every rank gets, whichever launcher starts it."""
    env = {name: text for name, text in request.env.items() if not _OF_ANOTHER_JOB.fullmatch(name)}
    env.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if not any(layout.addresses):
        env.setdefault("GLOO_SOCKET_IFNAME", base.LOOPBACK_INTERFACE)
        env.setdefault("NCCL_SOCKET_IFNAME", base.LOOPBACK_INTERFACE)
    if len(layout.local) > 1:
        env.setdefault("OMP_NUM_THREADS", "1")
    env |= threads.shares(env, len(layout.local))
    if request.topology:
        env |= {
            "PADDLE_CLUSTER_TOPO_PATH": str(request.topology.absolute()),
            "PADDLE_ENABLE_AUTO_MAPPING": str(request.auto_map),
            "PADDLE_NEED_RANK_MAPPING": "False",
            "PADDLE_RANK_MAPPING_PATH": "",
        }
    return env


def planning(plan: Path, ranks: int | None) -> dict[str, str]:
    return {
        "MUSTER_PLAN": str(plan),
        "MUSTER_PLAN_RANKS": str(ranks or ""),
        "PADDLE_NEED_RANK_MAPPING": "True",
        "PADDLE_RANK_MAPPING_PATH": str(plan),
        "PADDLE_ENABLE_ELASTIC": "True",  # or Paddle's planner would do the relaunch itself
    }


def of_rank(
    rank: int, layout: Layout, meeting: Rendezvous, visible_gpus: int, run_id: str
) -> dict[str, str]:
    machines = list(dict.fromkeys(layout.addresses))
    machine = machines.index(layout.addresses[rank])
    local_ranks = layout.local_ranks()
    # Mapped GPUs are visible in the order of their ranks, so a local rank is also a device.
    devices = local_ranks if layout.gpus else [each % (visible_gpus or 1) for each in local_ranks]
    values: dict[tuple[str, ...], object] = {
        ("LOCAL_RANK", "PADDLE_LOCAL_RANK", "PADDLE_RANK_IN_NODE"): local_ranks[rank],
        ("LOCAL_WORLD_SIZE", "PADDLE_LOCAL_SIZE"): len(layout.local),
        ("NODE_RANK", "GROUP_RANK"): machine,
        ("GROUP_WORLD_SIZE", "PADDLE_NNODES"): len(machines),
        ("PADDLE_TRAINER_ID", "PADDLE_GLOBAL_RANK"): rank,
        ("PADDLE_TRAINERS_NUM", "PADDLE_GLOBAL_SIZE"): layout.size,
        ("MASTER_ADDR",): meeting.address,
        ("MASTER_PORT",): meeting.store_port,
        ("TORCHELASTIC_USE_AGENT_STORE",): True,
        ("PADDLE_MASTER",): f"{meeting.address}:{meeting.spare_port}",
        ("PADDLE_CURRENT_ENDPOINT",): meeting.endpoints[rank],
        ("PADDLE_TRAINER_ENDPOINTS",): ",".join(meeting.endpoints),
    }
    if visible_gpus:
        own = ("FLAGS_selected_gpus", "FLAGS_selected_accelerators", "PADDLE_LOCAL_DEVICE_IDS")
        values |= {own: devices[rank], ("PADDLE_WORLD_DEVICE_IDS",): ",".join(map(str, devices))}
    ours = {name: str(value) for names, value in values.items() for name in names}
    return base.variables(rank, layout.size, run_id) | ours
