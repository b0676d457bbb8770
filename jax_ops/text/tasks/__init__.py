"""A file for each task: its head on the device, and its work on the host."""
