"""Llama through `generate`: a step, a prefill, and a job whose outputs end at random."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.cases.models.generate_shared import check_greedy_ids, step_timer
from benchmarks.cases.models.llama_shapes import (
    LLAMA_1B,
    LLAMA_8B,
    PREFILL_PROMPT_TOKENS,
    PREFILL_PROMPTS,
    STEP_BATCHES,
    STEP_PROMPT_TOKENS,
    WEIGHT_SCALE,
    Shape,
)
from benchmarks.harness import Row, Timer, sized
from benchmarks.harness.jax_side import rand, repeat
from benchmarks.harness.sizes import log_normal

if TYPE_CHECKING:
    from jax_ops.models import Llama

# Both are whole turns of eight steps. The steps between them see no fewer keys, on average, than the peer's one.
FEW_NEW_TOKENS, MANY_NEW_TOKENS = sized((8, 72), (2, 6))
# Rounding adds up over many random layers, most of all in float8. A wrong kernel gives a gap of about 1.
TOLERANCE, FLOAT8_TOLERANCE = 0.1, 0.35

RAGGED_SHAPE = LLAMA_1B._replace(vocabulary=sized(32_000, 200))
RAGGED_PROMPT_LENGTHS = sized(log_normal(1024, 68, 0.5, 256, seed=0), log_normal(32, 6, 0.5, 16, seed=0))
RAGGED_MEAN_NEW_TOKENS, RAGGED_MOST_NEW_TOKENS = sized((100, 512), (4, 20))
RAGGED_MEAN_TOLERANCE = sized(0.15, 0.5)


def rows() -> Iterator[Row]:
    # JAX's allocator grows by doubling, so a worker holds a power of two, and its CUDA context.
    for case, batch in STEP_BATCHES.items():
        yield Row(f"{case}/jax_ops", _greedy_step, LLAMA_1B, batch, gibibytes=9 if batch < 128 else 13)
    yield Row("llama/1b/batch128/jax_ops-top_p", _top_p_step, LLAMA_1B, STEP_BATCHES["llama/1b/batch128"], gibibytes=13)
    yield Row("llama/1b/prefill/jax_ops", _prefill, LLAMA_1B, gibibytes=9)
    yield Row("llama/1b/prefill/jax_ops-float8", _prefill, LLAMA_1B, float8=True, gibibytes=9)
    yield Row("llama/1b/ragged/jax_ops", _ragged_job, RAGGED_SHAPE, gibibytes=37)
    yield Row("llama/8b/batch1/jax_ops", _greedy_step, LLAMA_8B, 1, gibibytes=33)
    yield Row("llama/8b/batch1/jax_ops-float8", _greedy_step, LLAMA_8B, 1, float8=True, gibibytes=17)


@functools.cache
def _random_llama(shape: Shape, float8: bool) -> "Llama":
    """Its weights are made on the device, once for all the rows that a worker gets."""
    from flax import nnx

    from jax_ops.models import Llama

    config = {
        "vocab_size": shape.vocabulary,
        "num_hidden_layers": shape.depth,
        "hidden_size": shape.hidden,
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.kv_heads,
        "intermediate_size": shape.inner,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    }
    # Each float8 layer gets arrays of its own, so the wide layers can share theirs, which spares their memory.
    draw = functools.cache(rand) if float8 else rand

    def fill(weight: jax.ShapeDtypeStruct) -> jax.Array:
        is_gain = weight.ndim == 1
        return jnp.ones(weight.shape, weight.dtype) if is_gain else draw(*weight.shape, scale=WEIGHT_SCALE)

    model = jax.tree.map(fill, jax.eval_shape(lambda: Llama(config, rngs=nnx.Rngs(0), dtype="bfloat16")))
    return model.quantize("float8") if float8 else model


def _prompts(shape: Shape, lengths: list[int]) -> list[np.ndarray]:
    """No two start with the same id, so the engine finds no prefix to share."""
    rng = np.random.default_rng(0)
    first_ids = rng.choice(shape.vocabulary, len(lengths), replace=False)
    return [
        np.append(first, rng.integers(shape.vocabulary, size=length - 1))
        for first, length in zip(first_ids, lengths, strict=True)
    ]


def _greedy_step(shape: Shape, batch: int, float8: bool = False) -> Timer:
    model, prompts = _random_llama(shape, float8), _prompts(shape, [STEP_PROMPT_TOKENS] * batch)
    generate = functools.partial(model.generate, prompts, eos_ids=())
    new_ids = generate(MANY_NEW_TOKENS)
    facts = check_greedy_ids(model, prompts[-1], new_ids[-1], FLOAT8_TOLERANCE if float8 else TOLERANCE)
    facts["bytes"] = sum(weight.nbytes for weight in jax.tree.leaves(model))
    return step_timer(generate, FEW_NEW_TOKENS, MANY_NEW_TOKENS, facts)


def _top_p_step(shape: Shape, batch: int) -> Timer:
    model, prompts = _random_llama(shape, False), _prompts(shape, [STEP_PROMPT_TOKENS] * batch)
    generate = functools.partial(model.generate, prompts, temperature=1.0, top_p=0.9, eos_ids=())
    generate(MANY_NEW_TOKENS)
    return step_timer(generate, FEW_NEW_TOKENS, MANY_NEW_TOKENS, {})


def _prefill(shape: Shape, float8: bool = False) -> Timer:
    """A whole call for one new token."""
    model, prompts = _random_llama(shape, float8), _prompts(shape, [PREFILL_PROMPT_TOKENS] * PREFILL_PROMPTS)
    generate = functools.partial(model.generate, prompts, 1, eos_ids=())
    facts = check_greedy_ids(model, prompts[-1], generate()[-1], FLOAT8_TOLERANCE if float8 else TOLERANCE)
    return Timer(lambda: repeat(lambda: len(generate())), facts=facts)


def _ragged_job(shape: Shape) -> Timer:
    """A whole call, prefill included, over the new tokens that it returns. The seed makes each call the same."""
    model, prompts = _random_llama(shape, False), _prompts(shape, RAGGED_PROMPT_LENGTHS)
    eos_ids = list(range(0, shape.vocabulary, RAGGED_MEAN_NEW_TOKENS))  # a random model favours no id
    generate = functools.partial(
        model.generate, prompts, RAGGED_MOST_NEW_TOKENS, temperature=1.0, seed=0, eos_ids=eos_ids
    )
    lengths = [len(ids) for ids in generate()]
    mean = sum(lengths) / len(lengths)
    facts: dict[str, float | str] = {"mean_new_tokens": round(mean, 1), "most_new_tokens": max(lengths)}
    if abs(mean / RAGGED_MEAN_NEW_TOKENS - 1) > RAGGED_MEAN_TOLERANCE:
        facts["error"] = f"the outputs have a mean of {mean:.1f} tokens, and should have about {RAGGED_MEAN_NEW_TOKENS}"
    return Timer(lambda: repeat(lambda: len(generate())), sum(lengths), facts=facts)
