"""Ops on Python lists of arrays."""
