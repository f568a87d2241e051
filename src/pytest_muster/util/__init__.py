"""Small helpers that know nothing of pytest or of processes."""
