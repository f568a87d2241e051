"""Reads what each test asks for: ranks, GPUs, memory and cores."""
