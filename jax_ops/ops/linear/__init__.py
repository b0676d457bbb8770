"""Linear layers: for many rows, for the few of a decoding step, and their derivatives."""
