"""The cases that time a model: encoding, generation and training."""
