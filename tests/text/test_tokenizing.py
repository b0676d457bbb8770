import json

import numpy as np
import pytest
from tokenizers import Tokenizer

import jax_ops
from jax_ops.models.checkpoint import Checkpoint
from jax_ops.text.encoding import encode_starts
from jax_ops.text.rows import RowMaker
from jax_ops.text.template import Template
from jax_ops.text.tokenizer import read_tokenizer
from tests.fixtures.encoder_files import ENCODERS, TEXTS, altered, expected, loaded, read

pytestmark = pytest.mark.filterwarnings("ignore:.* truncated to")

ONE_OF_EACH_KIND = ["bert-reranker", "roberta-masked", "xlm-roberta-reranker"]


def tokens(folder, texts=TEXTS):
    return [ids.tolist() for ids in jax_ops.load(folder).tokenize(texts)]


def test_padding_and_truncation_in_the_file_are_turned_off(tmp_path):
    tokenizer = Tokenizer.from_file(str(ENCODERS / "bert/tokenizer.json"))
    tokenizer.enable_padding(length=8)
    tokenizer.enable_truncation(8)
    assert tokens(altered("bert", tmp_path, files={"tokenizer.json": tokenizer.to_str()})) == expected("bert")["ids"]


@pytest.mark.parametrize("name", ["bert", "roberta-masked"])
def test_bare_vocabularies_give_the_same_ids(name, tmp_path):
    stored = read(f"{name}/tokenizer.json")["model"]
    if "merges" in stored:
        merges = "".join(f"{a} {b}\n" for a, b in stored["merges"])
        files = {"vocab.json": json.dumps(stored["vocab"]), "merges.txt": f"#version: 0.2\n{merges}"}
    else:
        files = {"vocab.txt": "\n".join(sorted(stored["vocab"], key=stored["vocab"].get))}
    folder, texts = altered(name, tmp_path, files=files | {"tokenizer.json": None}), [*TEXTS, "a [SEP] b</s>c"]
    assert tokens(folder, texts) == tokens(ENCODERS / name, texts)


def test_a_tokenizer_with_more_ids_than_the_model_is_an_error(tmp_path):
    tokenizer = Tokenizer.from_file(str(ENCODERS / "bert/tokenizer.json"))
    tokenizer.add_tokens(["zebra"])
    with pytest.raises(ValueError, match=f"gives the id {tokenizer.token_to_id('zebra')}, but vocab_size is"):
        jax_ops.load(altered("bert", tmp_path, files={"tokenizer.json": tokenizer.to_str()})).embed("zebra")


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_pairs_are_cut_and_joined_as_the_tokenizer_would(name):
    checkpoint, rng = Checkpoint(ENCODERS / name), np.random.default_rng(0)
    oracle, tokenizer = read_tokenizer(checkpoint), read_tokenizer(checkpoint)
    template = Template(checkpoint, tokenizer)
    pairs = [(TEXTS[-1][:a], TEXTS[-1][100 : 100 + b]) for a, b in rng.integers(40, size=(200, 2))]
    for limit in 20, 21:
        oracle.enable_truncation(limit)
        for (ids, second), pair in zip(RowMaker(tokenizer, template).pairs(pairs, limit), pairs, strict=True):
            want = oracle.encode(*pair)
            assert ids == want.ids
            assert [template.second_type * (i >= second) for i in range(len(ids))] == want.type_ids


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_reading_only_the_start_gives_the_same_tokens(name):
    tokenizer, rng = read_tokenizer(Checkpoint(ENCODERS / name)), np.random.default_rng(0)
    parts = [" " * 700, "x" * 99, "x" * 3000, "饺" * 50, " the miller", "́" * 900, "\n"]
    texts = ["".join(rng.choice(parts, 12)) for _ in range(30)]
    for got, want in zip(encode_starts(tokenizer, texts, 20), tokenizer.encode_batch(texts, False, False), strict=True):
        assert got.ids[:21] == want.ids[:21]


def test_a_huge_text_is_not_tokenised_whole():
    huge = "the miller counted the sacks " * 400_000
    assert len(encode_starts(read_tokenizer(Checkpoint(ENCODERS / "bert")), [huge], 256)[0]) < 4000
    np.testing.assert_array_equal(loaded("bert").tokenize(huge), loaded("bert").tokenize(huge[:1000]))
