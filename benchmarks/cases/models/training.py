"""The gradients of bert-base's layers, for the input and every weight, and the backward kernels in them."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import jax_ops
from benchmarks.cases.models.encoder import random_bert
from benchmarks.cases.stock_jax import layer_weights, padded_encoder
from benchmarks.harness import ENCODERS, TEXTS, Encoder, Row, Timer, Workload
from benchmarks.harness.jax_side import call_timer, offsets, op_timer, rand
from benchmarks.harness.sizes import ATTENTION_HEADS, TOKENS


def rows() -> Iterator[Row]:
    for name in ("queries", "mixed"):
        yield Row(f"train/bert-base/{name}/jax_ops", _packed, ENCODERS["bert-base"], TEXTS[name])
        yield Row(f"train/bert-base/{name}/jax-padded-cudnn", _padded, ENCODERS["bert-base"], TEXTS[name])
        yield Row(f"attention_gradient/d64/{name}/jax_ops", _attention, TEXTS[name])
    for who, implementation in (("jax_ops", None), ("jax_ops-reference", "reference")):
        yield Row(f"add_norm_gradient/16384x768/{who}", _add_norm, implementation)


def _mean_square(x: jax.Array) -> jax.Array:
    return jnp.square(x.astype(jnp.float32)).mean()


def _packed(encoder: Encoder, workload: Workload) -> Timer:
    x, cuts = rand(sum(workload.lengths), encoder.hidden), offsets(workload.lengths)

    def timer(depth: int, loss: Callable[[jax.Array], jax.Array], checked: bool) -> Timer:
        weights, structure = jax.tree.flatten(random_bert(encoder._replace(depth=depth)))

        def gradients(weights: list[jax.Array], x: jax.Array, cuts: jax.Array, implementation: Any = None) -> Any:
            def run(model: Any, x: jax.Array) -> jax.Array:
                # A capacity as docs/training.md advises. Making it is part of the time.
                hidden = jax_ops.Ragged(jnp.pad(x, [(0, -len(x) % 128), (0, 0)]), cuts, workload.max_len)
                return loss(model.run_layers(hidden, implementation=implementation).values[: len(x)])

            d_model, d_x = jax.grad(run, (0, 1))(jax.tree.unflatten(structure, weights), x)
            return jax.tree.leaves(d_model.layers), d_x

        twin = functools.partial(gradients, implementation="reference") if checked else None
        return call_timer(gradients, weights, x, cuts, twin=twin)

    # The twin keeps gigabytes a layer, and the mean square of a layer norm is too flat to show a wrong gradient.
    check = timer(1, lambda hidden: jnp.sin(hidden.astype(jnp.float32)).sum(), checked=True)
    return dataclasses.replace(timer(encoder.depth, _mean_square, checked=False), facts=check.facts)


def _padded(encoder: Encoder, workload: Workload) -> Timer:
    layers = [layer_weights(encoder.hidden) for _ in range(encoder.depth)]
    x = rand(len(workload.lengths), workload.max_len, encoder.hidden)
    loss = lambda *args: _mean_square(padded_encoder(*args, heads=encoder.heads))
    return call_timer(jax.grad(loss, (0, 1)), x, layers, jnp.array(workload.lengths))


def _attention(workload: Workload) -> Timer:
    """Forward and backward."""

    def gradient(qkv: jax.Array, cotangent: jax.Array, cuts: jax.Array, implementation: Any = None) -> Any:
        options = {"max_seq_len": workload.max_len, "implementation": implementation}
        return jax.vjp(lambda qkv: jax_ops.varlen_attention_qkv(qkv, cuts, **options), qkv)[1](cotangent)

    make_args = lambda: [rand(sum(workload.lengths), parts * ATTENTION_HEADS, 64) for parts in (3, 1)]
    twin = functools.partial(gradient, implementation="reference")
    return op_timer(gradient, make_args, shared=[offsets(workload.lengths)], twin=twin)


def _add_norm(implementation: Any) -> Timer:
    """Backward alone."""

    def gradients(cotangent: jax.Array, *operands: jax.Array, implementation: Any = implementation) -> Any:
        op = functools.partial(jax_ops.bert_add_norm, implementation=implementation)
        return jax.vjp(op, *operands)[1](cotangent)[1:]

    return op_timer(
        gradients,
        lambda: [rand(TOKENS, 768) for _ in range(3)],
        shared=[rand(768), rand(768)],
        twin=functools.partial(gradients, implementation="reference"),
        facts={"bytes": 4 * TOKENS * 768 * 2},
    )
