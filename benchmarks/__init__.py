"""Our ops and models beside their peers, on one GPU: `python -m benchmarks --help`."""
