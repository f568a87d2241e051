import os

import pytest

from pytest_muster.machine import limits

MIB = 1 << 20


def host(root, cgroup, **files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": cgroup}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.fixture
def eight_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.delenv("SLURM_CPUS_ON_NODE", raising=False)


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "1600000 100000"}, 8),
        ("0::/not/mounted/here", {"cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
        (
            "3:cpu,cpuacct:/\n0::/",
            {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"},
            4,
        ),
    ],
)
def test_cores(tmp_path, eight_cores, cgroup, files, cores):
    assert limits.cores(host(tmp_path, cgroup, **files)) == cores


@pytest.mark.parametrize(
    ("given", "cores", "group"),
    [("3", 3, "slurm 12.0"), ("8", 8, ""), ("64", 8, ""), ("0", 8, ""), ("2(x3)", 8, "")],
)
def test_cpus_that_slurm_gives_count_as_a_quota(
    tmp_path, eight_cores, monkeypatch, given, cores, group
):
    for name, value in {"CPUS_ON_NODE": given, "JOB_ID": "12", "STEP_ID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert (limits.cores(tmp_path), limits.cpu_group(tmp_path)) == (cores, group)


@pytest.mark.parametrize(
    ("cgroup", "files"),
    [
        ("0::/a/b", {"a/memory.max": str(300 * MIB), "a/b/memory.max": "max",
                     "a/memory.stat": f"anon {100 * MIB}\nfile {150 * MIB}"}),
        ("4:memory:/a", {"memory/memory.limit_in_bytes": str(2**63 - 4096),
                         "memory/a/memory.limit_in_bytes": str(300 * MIB),
                         "memory/a/memory.stat": f"cache {150 * MIB}\ntotal_rss {100 * MIB}"}),
    ],
)  # fmt: skip
def test_memory_counts_the_page_cache_as_available(tmp_path, cgroup, files):
    assert limits.memory(host(tmp_path, cgroup, **files)) == (300 * MIB, 200 * MIB)
