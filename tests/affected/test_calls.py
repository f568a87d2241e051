"""The watch on calls misses none, whatever else the interpreter does meanwhile."""

import subprocess
import sys

COLLECTIONS = """
import gc
from pytest_muster.affected import calls

def functions(count, file):
    return [eval(compile("lambda: 0", f"{file}{number}", "eval")) for number in range(count)]

ours, others = functions(300, "ours"), iter(functions(20_000, "others"))
watch = calls.watch(lambda code: code.co_filename.startswith("ours"))
# Finalizers and weak references also run Python code in a collection.
gc.callbacks.append(lambda *_: [each() for each in (ours[0], ours[-1], next(others, int))])
gc.set_threshold(50)
for _ in range(20):
    for function in ours:
        function()
    print(len({code.co_filename for code in watch.take()}))
"""


def test_a_garbage_collection_hides_no_call():
    output = subprocess.check_output([sys.executable, "-c", COLLECTIONS], text=True)
    assert output.split() == ["300"] * 20
