"""The families through `jax_ops.load` and the command."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jax_ops
from jax_ops.cli import loading, main
from tests.fixtures import family_cases as cases
from tests.fixtures.encoder_files import TEXTS
from tests.fixtures.family_cases import CONTEXT, FAMILIES, QUESTION, SEQUENCES, heads_of, stored, text_of

TESTED_ELSEWHERE = {"bert", "distilbert", "roberta", "xlm-roberta", "gpt2", "llama", "bloom"}
ENCODERS = [name for name in FAMILIES if name not in TESTED_ELSEWHERE and "causal" not in heads_of(name)]
DECODERS = [name for name in FAMILIES if name not in TESTED_ELSEWHERE and "causal" in heads_of(name)]
SINGLES = [text_of(ids[1:-1]) for ids in SEQUENCES[1:]]


def load(folder, name, head):
    return jax_ops.load(cases.write_checkpoint(folder, name, head), dtype="float32")


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


@pytest.fixture
def command(monkeypatch, tmp_path, capsys):
    """Gives the results, and the model that made them with its programs compiled."""
    monkeypatch.setattr(loading, "_cache_compiled_programs", lambda: None)  # it would stay on for the other tests
    loaded, load = [], jax_ops.load
    monkeypatch.setattr(jax_ops.text, "load", lambda *args, **how: loaded.append(load(*args, **how)) or loaded[-1])

    def run(task, name, head, lines, *flags):
        folder, source = cases.write_checkpoint(tmp_path / "model", name, head), tmp_path / "in.txt"
        source.write_text("".join(f"{line}\n" for line in lines))
        assert main([task, str(folder), str(source), "--dtype", "float32", *flags]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()], loaded[-1]

    return run


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_embeds(name, command):
    """From a checkpoint with a masked-token head, as pre-trained ones are published."""
    records, model = command("embed", name, "masked", SINGLES)
    for got in [record["embedding"] for record in records], model.embed(SINGLES):
        assert_allclose(got, stored(name)["mean"][1:], rtol=0, atol=5e-5)


def test_a_decoder_that_sees_both_ways_embeds(tmp_path):
    name = "gemma3_text-bidirectional"
    assert_allclose(load(tmp_path, name, "base").embed(SINGLES), stored(name)["mean"][1:], rtol=0, atol=5e-5)


@pytest.mark.parametrize("name", [*ENCODERS, "modernbert-biases"])
def test_an_encoder_classifies(name, tmp_path):
    results = load(tmp_path, name, "sequence").classify(SINGLES)
    for got, want in zip(results, softmax(stored(name)["sequence"][1:]), strict=True):
        assert got.probabilities == pytest.approx(dict(zip(cases.LABELS, want, strict=True)), rel=1e-3)


@pytest.mark.parametrize("name", [name for name in ENCODERS if "answers" in heads_of(name)])
def test_an_encoder_answers(name, tmp_path):
    rows = [0, *range(len(QUESTION) + 2, len(SEQUENCES[0]) - 1)]  # the first token shares the softmax with the context
    starts, ends = softmax(stored(name)["answers"][rows].T)[:, 1:]
    score, first, last = max((p * q, i, j) for i, p in enumerate(starts) for j, q in enumerate(ends) if 0 <= j - i < 15)
    got = load(tmp_path, name, "answers").answer(text_of(QUESTION), text_of(CONTEXT))
    assert (got.text, got.score) == (text_of(CONTEXT[first : last + 1]), pytest.approx(score, rel=1e-3))


@pytest.mark.parametrize("name", DECODERS)
def test_a_decoder_generates(name, command):
    prompts, greedy = [text_of(ids) for ids in stored(name)["index"]["prompts"]], stored(name)["index"]["greedy"]
    records, model = command("generate", name, "causal", prompts, "--max-new-tokens", str(cases.NEW_TOKENS))
    assert [record["ids"] for record in records] == greedy
    assert [result.text.strip() for result in model.generate(prompts, cases.NEW_TOKENS)] == list(map(text_of, greedy))


@pytest.mark.hub
@pytest.mark.parametrize("name", cases.HUB)
def test_real_models_equal_sentence_transformers(name):
    """The last text is longer than ModernBERT's window and MPNet's buckets."""
    with np.load(cases.FOLDER / "hub.npz") as results:
        want = results[name.replace("/", "--")]
    assert_allclose(jax_ops.load(name, dtype="float32").embed(TEXTS), want, rtol=0, atol=2e-5 * abs(want).max())
