"""A whole step of a bert-base classifier, as a user writes it: ids in, dropout, float32 master weights and AdamW."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cases.models.encoder import random_bert
from benchmarks.harness import ENCODERS, Encoder, Row, Timer, Workload
from benchmarks.harness.jax_side import repeat
from benchmarks.harness.sizes import BERT_VOCABULARY, SHORT_AND_LONG
from benchmarks.harness.timing import Run
from jax_ops import Ragged


def rows() -> Iterator[Row]:
    for name, workload in SHORT_AND_LONG.items():
        yield Row(f"train/bert-base-step/{name}/jax_ops", _step, ENCODERS["bert-base"], workload)


def _step(encoder: Encoder, workload: Workload) -> Timer:
    import optax

    optimizer, rng = optax.adamw(1e-5, weight_decay=0.01), np.random.default_rng(0)
    tokens = sum(workload.lengths)
    sequences = [rng.integers(BERT_VOCABULARY, size=length) for length in workload.lengths]
    ids = Ragged.from_list(sequences, tokens + -tokens % 128, max_len=workload.max_len)
    ids, classes = jax.device_put((ids, rng.integers(2, size=len(sequences))))

    def loss(model: Any, ids: Ragged, classes: jax.Array, key: jax.Array) -> jax.Array:
        layers_key, head_key = jax.random.split(key)
        logits = model.classify(model(ids, dropout_key=layers_key), dropout_key=head_key)
        return optax.softmax_cross_entropy_with_integer_labels(logits, classes).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(model: Any, state: Any, key: jax.Array, ids: Ragged, classes: jax.Array) -> tuple[Any, Any, jax.Array]:
        key, dropout_key = jax.random.split(key)
        updates, state = optimizer.update(jax.grad(loss)(model, ids, classes, dropout_key), state, model)
        return optax.apply_updates(model, updates), state, key

    def load() -> Run:
        model = random_bert(encoder, param_dtype=jnp.float32, labels=2)
        carried = model, jax.jit(optimizer.init)(model), jax.random.key(0)

        def advance() -> jax.Array:
            nonlocal carried
            carried = step(*carried, ids, classes)
            return carried[-1]

        return repeat(advance)

    load()(1)
    return Timer(load)
