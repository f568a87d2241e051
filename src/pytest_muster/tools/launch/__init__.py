"""Launches whole distributed programs, for `muster launch` and the `launch` fixture.

Start reading at `runner`. `rank_exec` and `inside` run in the launched processes.
"""
