"""What an import costs in time and memory, and who is to blame."""
