"""Every module here that defines `rows()` is found by the runner. See ../README.md."""
