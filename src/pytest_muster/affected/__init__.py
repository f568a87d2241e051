"""Finds the tests that a change can reach.

In a worker, `recorder` gathers each test's `marks`. `observer` has the functions that ran from
`calls`, and the files and variables from `inputs`. `offspring` adds what a test's children have
used, and `memory` what earlier tests have left behind.

In the controller, `snapshot` describes the project as it is now and `store` keeps each test's last
pass. `changes` compares the two, with `outline` for Python files, and `opens` finds the files that
were read without Python's knowledge. `loading` notes what the controller itself runs. `ledger`
joins those parts, and `plugin` selects and orders.
"""
