"""Lets a test under a short time limit get to its hang, however slow the machine is."""


def clock_starts_after(test, *names):
    """A conftest file that holds back the `func_only` limit of `test` until these files exist.

    The supervisor starts that clock when it hears that the test's call has begun.
    """
    return f"""
        from pytest_muster.controller.gang import GangSupervisor
        from pytest_muster.util.clock import monotonic

        def handle(gang, event, now, rank=0, usual=GangSupervisor.handle):
            if getattr(event, "when", "") == "call" and event.reports[0].get("nodeid", "").endswith("::{test}"):
                for name in {names}:
                    wait_for(name)
                now = monotonic()
            return usual(gang, event, now, rank)

        GangSupervisor.handle = handle
    """
