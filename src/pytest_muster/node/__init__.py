"""One machine's side of a run: it starts, signals and measures the processes that are on it."""
