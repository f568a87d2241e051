"""How the runs on one host find each other: a folder with a locked file for each, and no daemon.

`place` names the folder, `folder` locks, reads and writes it, and `entries` is the files' format.
`words` says who has what. The decisions are in `scheduling/sharing.py`.
"""
