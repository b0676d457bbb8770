"""`Ragged`, the packed batch, and the ops on it."""
