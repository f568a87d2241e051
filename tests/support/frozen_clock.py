"""Code for an inner suite that stops the clock as freezegun does, under every name that it has."""

FREEZE_CLOCK = """
        def freeze_clock(monkeypatch):
            for name in "monotonic", "time":
                real = getattr(time, name)
                for key, module in list(sys.modules.items()):
                    if key.startswith(("time", "pytest_muster")) and vars(module).get(name) is real:
                        monkeypatch.setattr(module, name, lambda now=real(): now)
"""
