"""float8 decoders: generation through the cache, and a real model's perplexity."""

from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from jax_ops import models
from tests.fixtures import family_cases as cases

pytestmark = pytest.mark.filterwarnings("ignore:float8 gains no speed")

DECODERS = [name for name in cases.FAMILIES if "causal" in cases.heads_of(name)]
PROSE = Path(__file__).parents[1] / "fixtures" / "prose.txt"

logits = jax.jit(lambda model, ids: model.logits(model(ids)))


@pytest.mark.parametrize("name", DECODERS)
def test_steps_through_the_cache_choose_what_a_whole_call_does(name, tmp_path):
    model = models.from_pretrained(cases.write_checkpoint(tmp_path, name, "causal")).quantize("float8")
    prompt = cases.words(9, 3)
    [new_ids] = model.generate([prompt], 10, eos_ids=())
    scores = logits(model, np.array([prompt + new_ids]))[0, len(prompt) - 1 : -1]
    assert new_ids == scores.argmax(axis=1).tolist()


@pytest.mark.hub
def test_a_real_models_perplexity_is_within_three_percent():
    name = "HuggingFaceTB/SmolLM2-135M"
    ids = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json")).encode(PROSE.read_text("utf-8")).ids
    pages, wide = np.reshape(ids[: 5 * 512], (5, 1, 512)), models.from_pretrained(name)
    loss = jax.jit(
        lambda model, ids: optax.softmax_cross_entropy_with_integer_labels(logits(model, ids)[:, :-1], ids[:, 1:])
    )
    exact, rounded = (np.exp(np.mean([loss(model, ids) for ids in pages])) for model in (wide, wide.quantize("float8")))
    assert exact < 100 and 1 < rounded / exact < 1.03
