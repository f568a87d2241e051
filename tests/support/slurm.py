"""A real Slurm on this machine, in a network that no packet can leave."""

import contextlib
import os
import shutil
import subprocess

import pytest

from support.network import skip_unless_confined
from support.suite import wait_until

NODES = {"one": 6818, "two": 6819}
CPUS, GPUS = 8, 2  # Each node claims these, whatever the machine has.

# Nothing confines a job to the CPUs or GPUs that it was given, as on many small clusters.
_CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
MailProg=/bin/true
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
{nodes}
PartitionName=all Nodes=ALL Default=YES State=UP
"""
_NODE = "NodeName={} NodeAddr=127.0.0.1 NodeHostname=localhost Port={} CPUs={} Gres=gpu:{}"
# Slurm resolves no address unless the machine has one other than 127.0.0.1.
_START = """
set -e
ip link set lo up
ip address add 192.0.2.1/32 dev lo
slurmctld -D &
for node; do slurmd -D -N "$node" & done
touch started
wait
"""


def skip_unless_possible():
    if missing := [name for name in ("slurmctld", "slurmd", "sbatch") if not shutil.which(name)]:
        pytest.skip(f"needs Slurm, and {missing[0]} is not on PATH")
    if os.geteuid() != 0:
        pytest.skip("needs root, to start slurmd")
    skip_unless_confined()


@contextlib.contextmanager
def cluster(folder):
    """Yields the words to put before a command that is to use the cluster."""
    nodes = "\n".join(_NODE.format(*node, CPUS, GPUS) for node in NODES.items())
    (folder / "slurm.conf").write_text(_CONFIGURATION.format(folder=folder, nodes=nodes))
    for number in range(GPUS):
        (folder / f"gpu{number}").symlink_to("/dev/null")
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-{GPUS - 1}]\n")
    choose = ["env", f"SLURM_CONF={folder}/slurm.conf"]
    # With process ids of their own, the daemons and all their jobs end when this one process does.
    namespaces = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
    with open(folder / "log", "wb") as log:
        daemons = subprocess.Popen(
            [*choose, *namespaces, "bash", "-c", _START, "bash", *NODES],
            cwd=folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log,
        )  # fmt: skip
    prefix = [*choose, "nsenter", f"--net=/proc/{daemons.pid}/ns/net"]

    def is_ready():
        idle = [*prefix, "sinfo", "--noheader", "--Node", "--states=idle", "--responding"]
        return len(subprocess.run(idle, capture_output=True).stdout.splitlines()) == len(NODES)

    try:
        # Until this file is there, the process may still be in the machine's own network.
        assert wait_until((folder / "started").exists), (folder / "log").read_text()
        assert wait_until(is_ready), (folder / "log").read_text()
        yield prefix
    finally:
        daemons.kill()
        daemons.wait()
