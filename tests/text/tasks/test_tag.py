"""`tag` against transformers' pipeline with `aggregation_strategy="first"`."""

import itertools

import jax
import numpy as np
import pytest

import jax_ops
from jax_ops import Entity, models
from jax_ops.text.tokenize import pieces, rows
from tests.fixtures.encoder_files import TEXTS
from tests.fixtures.task_files import LONG_NEWS, NER, NEWS, TAGGERS, expected, loaded, source

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # no text is cut


def wanted(name, texts):
    return [
        [Entity(text[start:end], label, start, end, pytest.approx(p, abs=1e-5)) for label, start, end, p in found]
        for text, found in zip(texts, expected("tag", name), strict=True)
    ]


@pytest.mark.parametrize("name", TAGGERS)
def test_tiny_taggers(name):
    """The last text takes several windows."""
    texts = [*NEWS, *TEXTS[:-1], TEXTS[-1][:500]]
    assert loaded(name).tag(texts) == list(loaded(name).stream("tag", iter(texts))) == wanted(name, texts)
    assert loaded(name).tag(texts[0]) == wanted(name, texts)[0]


@pytest.mark.hub
def test_a_real_tagger():
    texts = [*NEWS, LONG_NEWS]
    assert loaded(NER).tag(texts) == wanted(NER, texts)


@pytest.mark.parametrize("name", TAGGERS[:2])
def test_random_texts_give_ordered_entities_however_they_are_tokenised(name, monkeypatch):
    rng, words = np.random.default_rng(0), [*" ".join(NEWS).split(" "), "  ", "\n", "x" * 40]
    texts = [" ".join(rng.choice(words, count)) for count in (0, 1, 20, 90)]
    whole = loaded(name).tag(texts)
    assert whole[-1][-1].end > len(texts[-1]) - 60
    assert all(first.start <= second.start for found in whole for first, second in itertools.pairwise(found))
    for module in pieces, rows:
        monkeypatch.setattr(module, "PIECE_CHARACTERS", 97)
    monkeypatch.setattr(pieces, "_MARGIN", 60)
    assert loaded(name).tag(texts) == whole


def test_an_overflow_shows_in_the_scores():
    """The likeliest label among NaNs is the first, which is "O"."""
    module = jax.tree.map(lambda weight: np.full_like(weight, np.nan), models.from_pretrained(source(TAGGERS[0])))
    [entity] = jax_ops.load(module, device="cpu").tag(NEWS[0])
    assert entity.text == NEWS[0] and np.isnan(entity.score)
