"""MPI pools, private Ray clusters, and tests that run on each orchestrator."""
