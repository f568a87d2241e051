"""A run's nodes on a Ray cluster.

    controller ── relay ══ Ray ══ actor ── node ── templates and gangs

The relay and the actors pass bytes on, so the controller has one channel to each node's agent,
and the end of that channel is the loss of the node. Only they import Ray: its threads and signal
handlers, and its habit of ending a driver whose node has died, stay out of the other processes.
"""
