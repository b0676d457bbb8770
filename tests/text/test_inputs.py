"""What the encoder tasks take, and what they say about the rest."""

import concurrent.futures
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.fixtures.encoder_files import PAIRS, TEXTS, expected, loaded

pytestmark = pytest.mark.filterwarnings("ignore:.* truncated to")


def column(texts):
    return pytest.importorskip("pandas").Series(texts, index=range(len(texts), 0, -1))


@pytest.mark.parametrize("container", [tuple, iter, np.array, lambda texts: np.array(texts, object), column])
def test_any_sequence_of_strings_will_do(container):
    assert_array_equal(loaded("bert").embed(container(TEXTS)), loaded("bert").embed(TEXTS))


def test_a_lone_string_gives_one_result():
    close = lambda got, want: assert_allclose(got, want, atol=1e-5, strict=True)
    close(loaded("bert").embed(TEXTS[-1]), np.float32(expected("bert")["embed"][-1]))
    close(loaded("bert-reranker").rerank(*PAIRS[3]), np.float32(expected("bert-reranker")["rerank"][3]))
    assert loaded("bert-answerer").answer(*PAIRS[3]).text == expected("bert-answerer")["answer"][3]["text"]
    assert loaded("bert-classifier").classify(TEXTS[-1]).label == loaded("bert-classifier").classify(TEXTS)[-1].label


def test_no_texts_give_no_results():
    assert loaded("bert").embed([]).shape == loaded("bert").embed(iter([])).shape == (0, 64)
    assert loaded("bert-reranker").rerank("query", []).shape == (0,)
    assert loaded("bert-answerer").answer([], []) == loaded("bert-classifier").classify([]) == []


@pytest.mark.parametrize("container", [list, iter, column])
@pytest.mark.parametrize("bad", [None, float("nan"), 7, b"bytes"])
def test_what_is_no_text_is_an_error_with_its_index(container, bad):
    with pytest.raises(ValueError, match=r"^texts\[2\] must be a string, got"):
        loaded("bert").embed(container(["a", "b", bad]))
    with pytest.raises(ValueError, match=r"^passages\[1\] must be a string, got"):
        loaded("bert-reranker").rerank("query", container(["a", bad]))


@pytest.mark.parametrize(
    ("message", "misuse"),
    {
        "sequence of strings, got NoneType": lambda m: m.embed(None),
        "sequence of strings, got dict": lambda m: m.embed({"text": "a"}),
        "sequence of strings, got set": lambda m: m.embed({"a", "b"}),
        r"one column of strings, got shape \(1, 2\)": lambda m: m.embed(np.array([["a", "b"]])),
        r"texts\[1\] has a lone surrogate at character 2": lambda m: m.embed(["a", "ab\ud800"]),
        "pooling must be one of mean, cls, max, last, got 'sum'": lambda m: m.embed("a", pooling="sum"),
        "normalize must be True, False or None": lambda m: m.embed("a", normalize="no"),
        "prefix must be a string": lambda m: m.embed("a", prefix=1),
        "max_length must lie between 3 and 64, got 65": lambda m: m.embed("a", max_length=65),
        "max_length must lie between 5 and 64, got 4": lambda m: m.answer("a", "b", max_length=4),
        "max_length must be a whole number": lambda m: m.embed("a", max_length=8.5),
        "equally many, got 1 and 2": lambda m: m.answer(["a"], ["b", "c"]),
        "equally many, but contexts end after 1": lambda m: m.answer(iter("ab"), iter("c")),
        r"records\[0\] must be a pair": lambda m: list(m.stream("answer", ["ab"])),
    }.items(),
)
def test_misuse_is_named(message, misuse):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse(loaded("bert-answerer"))


@pytest.mark.parametrize(
    ("name", "use", "messages"),
    [
        ("bert", lambda m: m.embed([*TEXTS, TEXTS[-1]]), ["2 texts were truncated to 48 tokens"]),
        ("bert", lambda m: list(m.stream("embed", iter(TEXTS))), ["1 text was truncated to 48 tokens"]),
        ("bert", lambda m: m.embed("a " * 46), []),
        ("bert", lambda m: m.embed("a " * 47), ["1 text was truncated to 48 tokens"]),
        ("bert-reranker", lambda m: m.rerank(*PAIRS[3]), ["1 pair was truncated to 64 tokens"]),
        ("bert-answerer", lambda m: m.answer(*PAIRS[3]), []),
        ("bert-answerer", lambda m: m.answer(*PAIRS[4]), ["1 question was truncated to 20 tokens"]),
    ],
)
def test_truncation_warns_once_with_a_count_at_the_callers_line(name, use, messages):
    model = loaded(name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        use(model)
    assert [(str(warning.message), warning.filename) for warning in caught] == [(m, __file__) for m in messages]


def test_threads_with_different_limits_share_one_model():
    model = loaded("bert")
    use = lambda i: model.embed(TEXTS[i % 3 :] + TEXTS[: i % 3], max_length=[None, 40][i % 2])
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        results = list(pool.map(use, range(24)))
    for i, result in enumerate(results):
        assert_allclose(result, use(i), atol=1e-5)
