"""Trains a small language model of plain Flax layers on documents that are packed into rows.

Two lines name jax_ops: the layer's `attention_fn`, and its mask. Each document counts in steps of 1, 2 or 3, so its
next token follows from the earlier ones of that document alone.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_ops

VOCABULARY, WIDTH, HEADS, LONGEST = 16, 64, 2, 24


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.attention_norm, self.mlp_norm = nnx.LayerNorm(WIDTH, rngs=rngs), nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            HEADS, WIDTH, decode=False, attention_fn=jax_ops.flax_attention, rngs=rngs
        )
        self.up, self.down = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs), nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array, segment_ids: jax.Array) -> jax.Array:
        x += self.attention(self.attention_norm(x), mask=jax_ops.Segments(segment_ids, causal=True))
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class LanguageModel(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.tokens, self.positions = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs), nnx.Embed(LONGEST, WIDTH, rngs=rngs)
        self.block = Block(rngs)
        self.head = nnx.Linear(WIDTH, VOCABULARY, rngs=rngs)

    def __call__(self, tokens: jax.Array, positions: jax.Array, segment_ids: jax.Array) -> jax.Array:
        return self.head(self.block(self.tokens(tokens) + self.positions(positions), segment_ids))


def packed_batch(rng: np.random.Generator, rows: int, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Tokens, their positions in their documents, and segment ids, each `[rows, length]`. Id 0 marks the padding."""
    tokens, positions, segment_ids = np.zeros((3, rows, length), np.int32)
    for row in range(rows):
        ends = np.cumsum(rng.integers(4, LONGEST, length))
        ends = ends[ends <= length]
        for document, (start, end) in enumerate(zip([0, *ends], ends, strict=False), 1):
            steps = np.arange(end - start)
            tokens[row, start:end] = (rng.integers(VOCABULARY) + rng.integers(1, 4) * steps) % VOCABULARY
            positions[row, start:end], segment_ids[row, start:end] = steps, document
    return tokens, positions, segment_ids


def next_token_loss(model: LanguageModel, tokens: jax.Array, positions: jax.Array, segment_ids: jax.Array) -> jax.Array:
    logits = model(tokens, positions, segment_ids)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:])
    continues_a_document = positions[:, 1:] > 0
    return jnp.mean(losses, where=continues_a_document)


@nnx.jit
def train_step(model: LanguageModel, optimizer: nnx.Optimizer, *batch: jax.Array) -> jax.Array:
    loss, gradients = nnx.value_and_grad(next_token_loss)(model, *batch)
    optimizer.update(model, gradients)
    return loss


def train(steps: int) -> float:
    """Returns the last loss."""
    rng, model = np.random.default_rng(0), LanguageModel(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
    for step in range(1, steps + 1):
        loss = train_step(model, optimizer, *packed_batch(rng, rows=4, length=128))
        if step % 25 == 0:
            print(f"step {step}: loss {loss:.3f}")
    return float(loss)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    train(max(1, parser.parse_args().steps))
    print(f"a model without attention cannot get below ln 3 = {np.log(3):.3f}")
