"""Decides which tests run: lists, waives, opt-in markers and shards."""
