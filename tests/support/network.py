"""Gives a command a network of its own, which no packet can leave."""

import functools
import subprocess

import pytest

from support.suite import TAG

# A program that chooses its address for itself finds the second one, so a test can catch it.
_SETUP = "ip link set lo up && ip address add 192.0.2.1/32 dev lo && ip route add default dev lo"
# torch looks up its peers' names, and would wait 10 s each time for a server that cannot answer.
_NO_NAME_SERVER = r"""
for server in $(sed -n 's/^nameserver[[:space:]]*\([0-9.]*\)$/\1/p' /etc/resolv.conf); do
    ip route replace unreachable "$server"
done 2>/dev/null
"""


@functools.cache
def _prefix():
    for flags in "-n", "-rn":
        prefix = ["unshare", flags, "sh", "-c", f'{_SETUP} || exit{_NO_NAME_SERVER}exec "$@"', "sh"]
        if subprocess.run(["env", *prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return []


def confined(command):
    """The command as it is, on a machine that allows no network namespace."""
    return [*_prefix(), *command]


def confine(suite):
    """Run the suite's pytest processes in a network namespace, where that is allowed."""
    command = suite.command
    suite.command = lambda *args: confined(command(*args))


def keep_few_variables(suite):
    """However many this machine has, few enough for the MPI launcher that opens no port."""
    kept = ["PATH", "HOME", "PYTHONPATH", "LD_LIBRARY_PATH", "TMPDIR"]
    kept += ["PYTEST_DISABLE_PLUGIN_AUTOLOAD", TAG]
    suite.env = {name: suite.env[name] for name in kept if name in suite.env}


def skip_unless_confined():
    if not _prefix():
        pytest.skip("needs a network namespace, and `unshare` and `ip` cannot make one here")
