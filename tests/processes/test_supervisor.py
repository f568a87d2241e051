"""Templates and gangs, without pytest inside them."""

import os
import sys

from pytest_muster.frameworks.backends.base import MOST_RANKS
from pytest_muster.processes.reaper import Exited
from pytest_muster.processes.supervisor import Gone, Supervisor

TEMPLATE = """
import os, sys
from pytest_muster.processes import memo, template
from pytest_muster.processes.channel import Channel, adopt
forked = template.serve(Channel(adopt(int(sys.argv[2]))), sys.argv[1], lambda imports: None)
os._exit(memo.read(forked.shared[0]) + memo.read(forked.shared[1]))
"""


def test_every_rank_of_the_largest_gang_gets_what_they_share(tmp_path):
    supervisor, codes = Supervisor(), []
    try:
        command = [sys.executable, "-c", TEMPLATE, str(supervisor.folder)]
        template = supervisor.start_template(command, os.environ, tmp_path)
        supervisor.tell_workers(4)
        supervisor.start_workers(template, tmp_path, MOST_RANKS, 3)
        while Gone not in map(type, events := [event for *_, event in supervisor.poll(60)]):
            codes += [event.code for event in events if isinstance(event, Exited)]
        codes += [event.code for event in events if isinstance(event, Exited)]
    finally:
        supervisor.close()
    assert codes == [7] * MOST_RANKS
