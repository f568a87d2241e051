"""`muster test`: runs pytest in a fork of a process that has the libraries imported.

`client` finds the server through `address`, and starts one if need be. `root` is that server. It
passes each order down its `branches` to one that has made the wanted imports, if `validity` says
that they still hold. A fork of that branch becomes pytest in `runs`, and keeps in touch with the
root through `startup/served.py`.
"""
