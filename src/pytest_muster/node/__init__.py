"""One machine's side of a run: starts, signals and measures the processes that are on it."""
