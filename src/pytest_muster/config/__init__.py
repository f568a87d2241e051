"""Reads a run's settings, ids and history from pytest's config."""
