"""This folder leads the PYTHONPATH of a launched rank, so it holds only `sitecustomize`."""
