"""Comes first on the PYTHONPATH of a launched rank, so it holds `sitecustomize` alone."""
