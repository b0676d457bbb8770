"""A file for each family: its options, the names of its weights, and its class."""
