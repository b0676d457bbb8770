"""Batches, queues and searches. It knows a model only by a protocol."""
