"""`muster watch`: runs the tests again after each save.

`loop` ties the parts together. `folders` says what is watched, `changes` what has changed there,
and `triggers` whether that calls for a run. `run` is one run, and `keyboard` has the terminal
between runs. `interrupts` tells Ctrl-C from `kill -INT`.
"""
