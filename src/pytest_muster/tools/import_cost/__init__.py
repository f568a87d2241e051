"""What an import costs in time and memory, and which modules cause that."""
