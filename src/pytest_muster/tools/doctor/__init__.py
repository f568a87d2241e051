"""`muster doctor`: shows how a run of a suite would start, without running a test."""
