"""Our side of the encoder cases: all of `Bert`'s layers, on packed hidden states."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.harness import ENCODERS, TEXTS, Encoder, Row, Timer, Workload
from benchmarks.harness.jax_side import call_timer, offsets, rand
from benchmarks.harness.sizes import BERT_VOCABULARY
from jax_ops import Ragged


def rows() -> Iterator[Row]:
    for model, encoder in ENCODERS.items():
        for name, workload in TEXTS.items():
            yield Row(f"encoder/{model}/{name}/jax_ops", _layers, encoder, workload)


def random_bert(encoder: Encoder, **options: Any) -> Any:
    """A bfloat16 `Bert` with weights like the peers': no bias is zero, and no gain is one."""
    from flax import nnx

    from jax_ops.models import Bert

    config = {
        "vocab_size": BERT_VOCABULARY,
        "num_hidden_layers": encoder.depth,
        "hidden_size": encoder.hidden,
        "num_attention_heads": encoder.heads,
        "intermediate_size": 4 * encoder.hidden,
    }

    def fill(path: Any, weight: Any) -> jax.Array:
        is_gain = weight.ndim == 1 and "weight" in jax.tree_util.keystr(path)
        values = rand(*weight.shape, scale=0.1 if is_gain else 0.03, dtype=weight.dtype)
        return 1 + values if is_gain else values

    outline = jax.eval_shape(lambda: Bert(config, rngs=nnx.Rngs(0), dtype=jnp.bfloat16, **options))
    return jax.tree.map_with_path(fill, outline)


def _layers(encoder: Encoder, workload: Workload) -> Timer:
    weights, structure = jax.tree.flatten(random_bert(encoder))  # once, as `jax_ops.load` does

    def run(weights: list[jax.Array], x: jax.Array, offsets: jax.Array, implementation: Any = None) -> jax.Array:
        model = jax.tree.unflatten(structure, weights)
        return model.run_layers(Ragged(x, offsets, workload.max_len), implementation=implementation).values

    args = weights, rand(sum(workload.lengths), encoder.hidden), offsets(workload.lengths)
    return call_timer(run, *args, twin=functools.partial(run, implementation="reference"))
