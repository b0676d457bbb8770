"""A greedy GPT-2 step through our loop: on the kernels, and on their twins alone."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Row, Timer, sizes
from benchmarks.harness.jax_side import UNTUNED, repeat
from benchmarks.harness.sizes import FEW_NEW_TOKENS, GPT2, GPT2_VOCABULARY, MANY_NEW_TOKENS, PROMPT_TOKENS
from jax_ops import Ragged


def rows() -> Iterator[Row]:
    for batch in sizes.GENERATION_BATCHES:
        yield Row(f"generate/gpt2/batch{batch}/jax_ops", _timer, batch, None)
        yield Row(f"generate/gpt2/batch{batch}/jax_ops-reference", _timer, batch, "reference")


def _timer(batch: int, implementation: Any) -> Timer:
    from flax import nnx

    from jax_ops.models import Gpt2

    config = {"vocab_size": GPT2_VOCABULARY, "n_layer": GPT2.depth, "n_embd": GPT2.hidden, "n_head": GPT2.heads}
    model = Gpt2(config, rngs=nnx.Rngs(0), dtype="bfloat16")
    prompts = np.random.default_rng(0).integers(GPT2_VOCABULARY, size=(batch, PROMPT_TOKENS))
    generate = functools.partial(model.generate, prompts, eos_ids=(), implementation=implementation)
    facts = {"bytes": sum(weight.nbytes for weight in jax.tree.leaves(model))}
    new_ids = np.array(generate(MANY_NEW_TOKENS))
    if implementation is None and (gap := _gap_to_the_twins_choice(model, prompts[-1], new_ids[-1])) > 0.06:
        facts["error"] = f"a token's logit in the twins is {gap:.3g} of the largest below the best; 0.06 is allowed"
    load = lambda count: repeat(lambda: len(generate(count)))
    return Timer(
        lambda: load(MANY_NEW_TOKENS),
        MANY_NEW_TOKENS - FEW_NEW_TOKENS,
        baseline=lambda: load(FEW_NEW_TOKENS),
        facts=facts,
    )


def _gap_to_the_twins_choice(model: Any, prompt: np.ndarray, new_ids: np.ndarray) -> float:
    """Equal ids would be too much to ask: in bfloat16, the best logits of a random model are often tied."""

    def gap(model: Any, ids: Ragged) -> jax.Array:
        hidden = model(ids, implementation="reference").values[PROMPT_TOKENS - 1 : -1]
        logits = model.logits(hidden, implementation="reference").astype(jnp.float32)
        return (logits.max(-1) - logits[jnp.arange(MANY_NEW_TOKENS), new_ids]).max() / logits.max()

    return float(jax.jit(gap, compiler_options=UNTUNED)(model, Ragged.from_list([np.concatenate([prompt, new_ids])])))
