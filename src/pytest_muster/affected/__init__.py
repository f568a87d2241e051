"""Finds the tests that a change can reach.

In a worker, `recorder` gathers each test's `marks`: the functions that ran from `calls`, the files,
variables and processes from `inputs`, and what earlier tests left behind from `memory`. In the
controller, `snapshot` describes the project as it is now and `store` keeps each test's last pass.
`changes` compares the two, with `outline` for Python files, and `opens` finds the files that were
read without Python's knowledge. `ledger` joins those parts, and `plugin` selects and orders.
"""
