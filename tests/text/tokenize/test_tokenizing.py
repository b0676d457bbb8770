import json

import numpy as np
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import jax_ops
from jax_ops.checkpoint.reading import Checkpoint
from jax_ops.text.tokenize.rows import RowMaker
from jax_ops.text.tokenize.starts import Encoder
from jax_ops.text.tokenize.template import Template
from jax_ops.text.tokenize.word_piece import WordPiece
from tests.fixtures.encoder_files import ENCODERS, TEXTS, altered, expected, loaded, read
from tests.text.tokenize.reading import tokenizer_of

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
    oracle, tokenizer = tokenizer_of(checkpoint), tokenizer_of(checkpoint)
    template = Template(checkpoint, tokenizer)
    pairs = [(TEXTS[-1][:a], TEXTS[-1][100 : 100 + b]) for a, b in rng.integers(40, size=(200, 2))]
    for limit in 20, 21:
        oracle.enable_truncation(limit)
        for (ids, second), pair in zip(next(RowMaker(tokenizer, template).pairs([pairs], limit)), pairs, strict=True):
            # Of two long texts, the longer keeps the odd token. `oracle.encode(*pair)` cannot say which that is from
            # tokenizers 0.23 on, where it stops reading each text at the limit. So the oracle gets them whole.
            whole = [tokenizer.encode(text, add_special_tokens=False) for text in pair]
            want = oracle.post_process(*whole)
            if min(map(len, whole)) < limit:
                assert want.ids == oracle.encode(*pair).ids
            assert ids.tolist() == want.ids
            assert [template.second_type * (i >= second) for i in range(len(ids))] == want.type_ids


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_reading_only_the_start_gives_the_same_tokens(name):
    tokenizer, rng = tokenizer_of(Checkpoint(ENCODERS / name)), np.random.default_rng(0)
    parts = [" " * 700, "x" * 99, "x" * 3000, "饺" * 50, " the miller", "́" * 900, "\n"]
    texts = ["".join(rng.choice(parts, 12)) for _ in range(30)]
    want = [encoding.ids[:20] for encoding in tokenizer.encode_batch(texts, add_special_tokens=False)]
    encoder = Encoder(tokenizer)
    for _ in "with new characters", "with known ones":
        assert [ids.tolist() for ids in encoder.starts(texts, 20)] == want


@pytest.mark.parametrize("name", ONE_OF_EACH_KIND)
def test_a_huge_text_is_not_tokenised_whole(name, monkeypatch):
    huge, lengths, encode = "the miller [SEP] counted the sacks " * 300_000, [], Tokenizer.encode_batch_fast

    def spy(self, texts, **options):
        lengths.extend(map(len, texts))
        return encode(self, texts, **options)

    monkeypatch.setattr(Tokenizer, "encode_batch_fast", spy)
    np.testing.assert_array_equal(loaded(name).tokenize(huge), loaded(name).tokenize(huge[:1000]))
    assert 1000 < max(lengths) < 10_000


@pytest.mark.parametrize(("lowercase", "strip_accents"), [(True, None), (False, None), (True, False), (False, True)])
def test_the_fast_word_piece_gives_the_ids_of_the_tokenizer(lowercase, strip_accents):
    rng = np.random.default_rng(0)
    tricky = "aAbB ßẞİıΣσςǅﬁÉé\u0301\u0323한ᄒ饺豈🍜«—#[]"
    tricky += "\t\n\x00\x1f\x7f\x85\xa0\xad\u200b\u2028\ufffd\u1fef≠\U0001d165\U0001d16d"
    ranges = [(0, 0xD800, 1500), (0, 0x800, 500), (0xE000, 0x20000, 1000)]
    anything = [chr(code) for low, high, count in ranges for code in rng.integers(low, high, count)]
    parts = [*tricky * 100, *anything, *[" "] * 1500, *["[SEP]", "ab" * 6, "é" * 12] * 30]
    texts = ["".join(parts[i] for i in rng.integers(len(parts), size=rng.integers(16))) for _ in range(4000)]

    normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    written = normalizer.normalize_str("".join(texts)).split()
    letters = sorted(set("".join(written)))
    pieces = [*letters[5:], *(word[:3] for word in written[::5])]
    entries = dict.fromkeys(["[UNK]", *pieces, *(f"##{piece}" for piece in pieces[3:])])
    tokenizer = Tokenizer(models.WordPiece({e: i for i, e in enumerate(entries)}, max_input_chars_per_word=12))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizers.BertPreTokenizer()
    tokenizer.add_special_tokens(["[SEP]"])

    assert WordPiece.fits(tokenizer)
    word_piece = WordPiece(tokenizer)
    word_piece.encode(texts, 9)  # learns the characters
    served = [(ids, text) for ids, text in zip(word_piece.encode(texts, 9), texts, strict=True) if ids is not None]
    assert len(served) > len(texts) / 2
    for ids, text in served:
        assert np.frombuffer(ids, np.int32).tolist() == tokenizer.encode(text).ids[:9], ascii(text)

    tokenizer.add_tokens(["matched after normalising"])
    assert not WordPiece.fits(tokenizer)


def test_many_distinct_characters_leave_no_cost_behind(monkeypatch):
    """Each is handed to the native code once, and not again with every call."""
    word_piece, handed = WordPiece(tokenizer_of(Checkpoint(ENCODERS / "bert"))), []
    native = word_piece._native

    class Counting:
        def __getattr__(self, name):
            count = lambda arguments: handed.append(sum(len(x) for x in arguments if isinstance(x, list | dict)))
            return lambda *arguments: count(arguments) or getattr(native, name)(*arguments)

    monkeypatch.setattr(word_piece, "_native", Counting())
    texts = ["".join(map(chr, range(start, start + 100))) for start in range(0x4E00, 0x4E00 + 20_000, 100)]
    word_piece.encode(texts, 128)
    assert None not in word_piece.encode(texts, 128)
    handed.clear()
    assert word_piece.encode(["hello"], 128) != [None] and handed == [1]
