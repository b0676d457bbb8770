"""Windows over long contexts, and spans as text. test_encoder_tasks.py has whole answers from transformers."""

import numpy as np
import pytest
from tokenizers import Tokenizer

import jax_ops
from jax_ops.text.tokenize import pieces, rows
from tests.fixtures.encoder_files import PAIRS, TEXTS, altered, loaded, read

pytestmark = pytest.mark.filterwarnings("ignore:.* truncated to")


@pytest.mark.parametrize(
    "context, picked, expected",
    [
        ("the lighthouse keeper", "g", "lighthouse"),
        ("등대는 높다", "대", "등대는"),
        ("这座塔很高", "塔", "塔"),
        ("塔高90米", "9", "90"),
        ("これはtowerですね", "w", "tower"),
        ("ที่นี่สูง", "น", "นี่"),
    ],
    ids=["english", "korean", "chinese", "digits", "japanese", "thai marks"],
)
def test_a_span_is_widened_to_its_word_but_not_across_a_script_without_spaces(context, picked, expected, tmp_path):
    """The tokenizer splits words at spaces alone, and has a token for each character. The model picks one."""
    stored = read("xlm-roberta-answerer/tokenizer.json")["model"]
    vocabulary = [*stored["vocab"][:4], *([character, -1.0] for character in sorted({"▁", *context}))]
    files = {"tokenizer.json": {"model": stored | {"vocab": vocabulary}, "added_tokens": []}}
    model = jax_ops.load(altered("xlm-roberta-answerer", tmp_path, files=files))
    token = model._tokenizer.encode(context, add_special_tokens=False).tokens.index(picked)
    model._runner.run = lambda head, bursts, limit: (np.float32([[token, token, 1]]) for rows in bursts for _ in rows)
    result = model.answer("", context)
    assert result.text == context[result.start : result.end] == expected


@pytest.mark.parametrize("name", ["bert-answerer", "xlm-roberta-answerer"])
def test_a_context_that_is_tokenised_in_pieces_gives_the_answer_of_the_whole(name, monkeypatch):
    rng, words = np.random.default_rng(0), [*TEXTS[-1].split(" "), "  ", "\n", "饺子", "x" * 40]
    contexts = [" ".join(rng.choice(words, count)) for count in (0, 1, 60, 400, 900)]
    whole = loaded(name).answer(PAIRS[0][0], contexts)
    for module in pieces, rows:
        monkeypatch.setattr(module, "PIECE_CHARACTERS", 97)
    monkeypatch.setattr(pieces, "_MARGIN", 60)
    assert loaded(name).answer(PAIRS[0][0], contexts) == whole


def test_a_huge_context_is_tokenised_only_a_little_ahead_of_the_model(monkeypatch):
    model, lengths, encode = loaded("bert-answerer"), [], Tokenizer.encode_batch

    def spy(self, texts, **options):
        lengths.extend(map(len, texts))
        return encode(self, texts, **options)

    def stop_at_the_first_window(head, bursts, limit):
        next(iter(next(iter(bursts))))
        return []

    monkeypatch.setattr(Tokenizer, "encode_batch", spy)
    monkeypatch.setattr(model._runner, "run", stop_at_the_first_window)
    assert model.answer(["who"], ["word " * 800_000]) == []
    assert 0 < sum(lengths) < 600_000
