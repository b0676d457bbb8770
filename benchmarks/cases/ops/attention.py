"""Our side of the attention table, with what each variant adds to it, and cuDNN's."""

import functools
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from benchmarks.cases.ops.attention_shapes import Shape, cases
from benchmarks.harness import Row, Timer, sized
from benchmarks.harness.jax_side import offsets, op_timer, rand

VARIANTS = ("softcap", "alibi", "relative_bias", "sinks", "dropout", "segments")
RADIUS = 128  # of the relative bias
CHECKED_TOKENS = 1024  # the twin gets the sequences that start before this row
SLOW_CALLS = 4  # in a program whose calls are long and need much memory

Arrays = dict[str, jax.Array]
Results = tuple[jax.Array, ...]


class Keywords(NamedTuple):
    """The arrays that all calls of a row share, by the op's names for them."""

    learned: Arrays  # these get a gradient
    fixed: Arrays


def rows() -> Iterator[Row]:
    for case, shape, gradients in cases():
        yield Row(f"{case}/jax_ops", _ours, shape, gradients, "plain")
        if shape.causal or not shape.window:  # cuDNN has no window to the right
            yield Row(f"{case}/jax-padded-cudnn", _cudnn, shape, gradients)
    for case, shape, gradients in cases("causal-d128", "texts-d96"):
        for variant in VARIANTS:
            yield Row(f"{case}/jax_ops-{variant}", _ours, shape, gradients, variant)


def _keywords(shape: Shape, variant: str) -> Keywords:
    if variant == "segments":
        ids = np.repeat(np.arange(1, len(shape.lengths) + 1, dtype=np.int32), shape.lengths)
        return Keywords({}, {"segment_ids": jnp.asarray(ids[None])})
    learned, fixed = {}, {"cu_seq_lens_q": offsets(shape.lengths)}
    if variant == "alibi":
        fixed["alibi_slopes"] = jnp.asarray(jax_ops.alibi_slopes(shape.heads))
    elif variant == "dropout":
        fixed["dropout_key"] = jax.random.PRNGKey(0)
    elif variant == "relative_bias":
        learned["relative_bias"] = rand(shape.heads, 2 * RADIUS + 1, dtype=jnp.float32)
    elif variant == "sinks":
        learned["sinks"] = rand(shape.heads, dtype=jnp.float32)
    return Keywords(learned, fixed)


def _attention(shape: Shape, variant: str, implementation: Literal["reference"] | None) -> Callable[..., jax.Array]:
    """A function of packed q, k and v, and of the variant's arrays by keyword."""
    settings = {"softcap": {"softcap": 30.0}, "dropout": {"dropout_rate": 0.1}}.get(variant, {})
    settings |= {"local_window_size": shape.window, "implementation": implementation}
    if variant != "segments":
        return functools.partial(jax_ops.varlen_attention, max_seq_len_q=shape.longest, causal=shape.causal, **settings)

    def in_one_row(q: jax.Array, k: jax.Array, v: jax.Array, **arrays: jax.Array) -> jax.Array:
        return jax_ops.dot_product_attention(q[None], k[None], v[None], is_causal=shape.causal, **arrays, **settings)[0]

    return in_one_row


def _passes(attention: Callable[..., jax.Array], arrays: list[jax.Array], keywords: Keywords) -> Results:
    """The result; and if a cotangent follows q, k and v, the gradients of those and of the learned arrays."""
    q, k, v, *cotangent = arrays

    def forward(q: jax.Array, k: jax.Array, v: jax.Array, learned: Arrays) -> jax.Array:
        return attention(q, k, v, **learned, **keywords.fixed)

    if not cotangent:
        return (forward(q, k, v, keywords.learned),)
    out, pull_back = jax.vjp(forward, q, k, v, keywords.learned)
    return out, *jax.tree.leaves(pull_back(*cotangent))


def _corner(shape: Shape) -> Shape:
    """The first sequences and the first key head. The twin pads, and the whole problem would not fit."""
    starts = np.cumsum([0, *shape.lengths[:-1]])
    lengths = shape.lengths[: np.searchsorted(starts, CHECKED_TOKENS)]
    return shape._replace(lengths=lengths, heads=shape.heads // shape.kv_heads, kv_heads=1)


def _ours(shape: Shape, gradients: bool, variant: str) -> Timer:
    corner = _corner(shape)

    def cut(x: jax.Array) -> jax.Array:
        return x[: corner.tokens, : x.shape[1] // shape.kv_heads]

    def cut_keyword(name: str, x: jax.Array) -> jax.Array:
        if name == "segment_ids":
            return x[:, : corner.tokens]
        if name == "cu_seq_lens_q":
            return x[: len(corner.lengths) + 1]
        return x if name == "dropout_key" else x[: corner.heads]

    def twin(arrays: list[jax.Array], keywords: Keywords) -> Results:
        # A table's gradient sums over all sequences, so a corner cannot check it.
        fixed = {name: cut_keyword(name, x) for name, x in (keywords.learned | keywords.fixed).items()}
        return _passes(_attention(corner, variant, "reference"), list(map(cut, arrays)), Keywords({}, fixed))

    return op_timer(
        functools.partial(_passes, _attention(shape, variant, None)),
        lambda: [[rand(*size) for size in shape.arrays(shape.tokens, gradients=gradients)]],
        shared=[_keywords(shape, variant)],
        twin=twin,
        twin_covers=lambda results: tuple(map(cut, results[:4])),
        tolerance=2**-5 if gradients else 2**-6,
        calls=SLOW_CALLS if gradients else None,
    )


def _cudnn(shape: Shape, gradients: bool) -> Timer:
    attention = functools.partial(
        jax.nn.dot_product_attention,
        is_causal=shape.causal,
        local_window_size=shape.window,
        implementation=sized("cudnn", "xla"),
    )
    is_padded = min(shape.lengths) < shape.longest
    names = ("query_seq_lengths", "key_value_seq_lengths") if is_padded else ()
    return op_timer(
        functools.partial(_passes, attention),
        lambda: [[rand(*size) for size in shape.arrays(len(shape.lengths), shape.longest, gradients=gradients)]],
        shared=[Keywords({}, dict.fromkeys(names, jnp.array(shape.lengths)))],
        calls=SLOW_CALLS if gradients or is_padded else None,
    )
