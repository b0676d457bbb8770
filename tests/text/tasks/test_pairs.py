"""Pairs of texts, and decoders with a `score` head, against transformers and `CrossEncoder`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.fixtures.encoder_files import PAIRS, TEXTS
from tests.fixtures.task_files import CLASSIFIERS, NLI, RERANKERS, expected, loaded

pytestmark = pytest.mark.filterwarnings("ignore:.* truncated to")

FIRSTS, SECONDS = zip(*PAIRS, strict=True)
BERT, QWEN3 = CLASSIFIERS


def assert_same(results, wanted):
    assert [result.probabilities for result in results] == [pytest.approx(want, abs=1e-5) for want in wanted]


@pytest.mark.parametrize("name", [*CLASSIFIERS, pytest.param(NLI, marks=pytest.mark.hub)])
def test_texts_and_pairs_equal_the_pipeline(name):
    """Qwen3's tokenizer ends each text with the pad id, which its classifier passes over."""
    model = loaded(name)
    assert [ids.tolist() for ids in model.tokenize(FIRSTS, text_pair=SECONDS)] == expected("tokenize", name)
    assert_same(model.classify(TEXTS) + model.classify(FIRSTS, text_pair=SECONDS), expected("classify", name))


def test_a_stream_may_mix_texts_and_pairs():
    records, wanted = [*TEXTS, *PAIRS], expected("classify", BERT)
    order = np.random.default_rng(0).integers(len(records), size=30)
    assert_same(loaded(BERT).stream("classify", (records[i] for i in order)), [wanted[i] for i in order])


def test_a_lone_text_goes_with_all_of_the_other_side():
    wanted = expected("classify", QWEN3)[len(TEXTS) :]
    assert_same(loaded(QWEN3).classify(FIRSTS[0], text_pair=SECONDS[:2]), wanted[:2])
    assert_same([loaded(QWEN3).classify(FIRSTS[0], text_pair=SECONDS[0])], wanted[:1])


@pytest.mark.parametrize("name", RERANKERS)
def test_a_decoder_reranks(name):
    assert loaded(name).tasks == ("embed", "rerank")
    assert_allclose(loaded(name).rerank(FIRSTS, SECONDS), expected("rerank", name), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "message, misuse",
    [
        ("texts and text_pair must be equally many, got 2 and 1", lambda m: m.classify(["a", "b"], text_pair=["c"])),
        ("equally many, but texts end after 1", lambda m: m.tokenize(iter("a"), text_pair=iter("bc"))),
        (r"text_pair\[1\] must be a string", lambda m: list(m.stream("classify", ["a", ("b", None)]))),
        (r"records\[0\] must be a pair", lambda m: list(m.stream("classify", [("a", "b", "c")]))),
        ("max_length must be at least 5 for a pair, got 4", lambda m: m.classify("a", 4, text_pair="b")),
    ],
)
def test_misuse_is_named(message, misuse):
    with pytest.raises(ValueError, match=message):
        misuse(loaded(BERT))
