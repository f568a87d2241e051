"""Launches whole distributed programs. Only `fixture` imports pytest."""
