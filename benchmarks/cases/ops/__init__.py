"""The cases that time one op."""
