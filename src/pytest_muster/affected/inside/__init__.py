"""This folder goes on the import path of a Python subprocess, until that has started."""
