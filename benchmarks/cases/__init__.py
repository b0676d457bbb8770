"""Every module under this folder that defines `rows()` is found by the runner. See ../README.md."""
