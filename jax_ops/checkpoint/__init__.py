"""Reads and writes models in the layout of transformers, whatever the family."""
