"""What Kubernetes, gVisor and machines with GPU memory as NUMA nodes show, as stand-in trees."""

import pytest

from pytest_muster.machine import limits, usage
from pytest_muster.processes import tree

MIB = 1 << 20


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return root


@pytest.mark.parametrize(
    ("files", "common", "memory"),
    [
        ({"pod/app/memory.oom.group": 0}, None, (800, 700)),
        ({"pod/app/memory.oom.group": 1}, (800, 700), (800, 600)),
        ({"pod/memory.high": 400 * MIB}, (400, 300), (800, 250)),
        ({"pod/memory.high": "max"}, None, (800, 700)),
    ],
)
def test_the_budget_keeps_clear_of_a_limit_that_hits_every_process(tmp_path, files, common, memory):
    stat = f"anon {90 * MIB}\nfile {300 * MIB}\npagetables {10 * MIB}"
    write(tmp_path, {"proc/self/cgroup": "0::/pod/app"})
    write(
        tmp_path / "sys/fs/cgroup", {"pod/memory.max": 800 * MIB, "pod/memory.stat": stat} | files
    )
    assert limits.common_limit(tmp_path) == (common and tuple(size * MIB for size in common))
    assert limits.memory(tmp_path) == tuple(size * MIB for size in memory)


@pytest.mark.parametrize(("driver", "available"), [("nvidia", 200), ("rtc", 500)])
def test_only_gpus_nodes_without_cores_are_not_ram(tmp_path, driver, available):
    write(tmp_path / "proc", {"meminfo": f"MemAvailable: {500 << 10} kB", f"driver/{driver}": ""})
    for number, cores, free in (0, "0-71", 100), (1, "\n", 300):
        files = {"cpulist": cores, "meminfo": f"Node {number} MemFree: {free << 10} kB"}
        write(tmp_path / f"sys/devices/system/node/node{number}", files)
    assert limits.memory(tmp_path).available == available * MIB


@pytest.fixture
def gvisor(tmp_path, monkeypatch):
    """Process 1 has the child 2, with the thread 3 and the child 4."""
    for task, group in (1, 1), (2, 2), (3, 2), (4, 4):
        status = f"Tgid:\t{group}\nVmSize:\t9000 kB\nVmRSS:\t2048 kB\nVmData:\t4000 kB\n"
        write(tmp_path, {f"{task}/status": status})
    write(tmp_path, {"1/task/1/children": "2 3 ", "2/task/2/children": "4 "})
    monkeypatch.setattr(tree, "_KERNEL_LISTS_CHILDREN", True)
    for module in tree, usage:
        monkeypatch.setattr(module, "PROC", str(tmp_path))
    return monkeypatch


def test_gvisors_threads_are_not_descendants(gvisor):
    found = tree.descendants(1)
    gvisor.undo()
    assert found == [2, 4]


def test_gvisors_resident_size_stands_in(gvisor):
    assert (usage.ram(2), usage.proportional_ram(4)) == ((2 * MIB, 2 * MIB), 2 * MIB)


def test_shares_are_read_again_only_if_the_processes_differ(tmp_path, monkeypatch):
    def process(pid, resident, share):
        rollup = f"Pss_Anon: {share << 10} kB"
        write(
            tmp_path,
            {f"{pid}/status": f"VmRSS: {resident << 10} kB", f"{pid}/smaps_rollup": rollup},
        )
        return pid

    monkeypatch.setattr(usage, "PROC", str(tmp_path))
    shared = usage.SharedRam()
    assert shared.read([process(1, 200, 50)], is_exact=False) == 50 * MIB
    assert shared.read([process(2, 202, 60)], is_exact=False) == 50 * MIB
    assert shared.read([2], is_exact=True) == 60 * MIB
    assert shared.read([process(3, 300, 150)], is_exact=False) == 150 * MIB
    assert shared.read([], is_exact=False) == 0
