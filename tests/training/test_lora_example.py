import argparse

import jax
import lora
import numpy as np
import pytest
from flax import nnx

import jax_ops
from jax_ops import Ragged, models
from tests.fixtures import family_cases as cases

DOCUMENTS = ["w4 w9 w6 w20 w7", "w5 w30 w12"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return cases.write_checkpoint(tmp_path_factory.mktemp("base"), "llama", "causal")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_learns_documents_and_their_ends_and_leaves_the_bits_of_the_base_alone(dtype, base, tmp_path, monkeypatch):
    monkeypatch.setattr(lora, "fast_dtype", lambda: dtype)
    trained, train = [], lora.train
    monkeypatch.setattr(lora, "train", lambda *arguments: trained.append(train(*arguments)) or trained[0])
    (tmp_path / "documents.csv").write_text("\n".join(["text", *DOCUMENTS * 8]))
    settings = ["--epochs", "40", "--learning-rate", "1e-2", "--batch-tokens", "40", "--rank", "4"]
    lora.main([str(base), str(tmp_path / "documents.csv"), str(tmp_path / "adapter"), *settings])

    _, _, frozen = nnx.split(trained[0], nnx.LoRAParam, ...)
    bits = lambda weights: [np.asarray(weight).tobytes() for weight in jax.tree.leaves(weights)]
    assert bits(frozen) == bits(nnx.state(models.from_pretrained(base, dtype=dtype)))
    results = jax_ops.load(tmp_path / "adapter").generate(["w4", "w5"], 8)
    assert [result.ids for result in results] == [[9, 6, 20, 7, cases.EOS], [30, 12, cases.EOS]]


def test_only_the_tokens_that_continue_a_document_count(base):
    ids = Ragged.from_list([[4, 9, 6], [], [5], [7, 8]], capacity=8)
    counted = jax.jit(lambda model: lora.next_token_losses(model, ids, None, None)[1])(models.from_pretrained(base))
    assert ids.values[1:][np.asarray(counted)].tolist() == [9, 6, 8]


def test_a_document_that_is_cut_gets_no_end(base):
    with pytest.warns(UserWarning, match="truncated"):
        documents = lora.tokenize(models.from_pretrained(base), [*DOCUMENTS, ""], argparse.Namespace(max_length=4))
    assert [ids.tolist() for ids in documents] == [[4, 9, 6, 20], [5, 30, 12, cases.EOS]]


@pytest.mark.parametrize(
    ("family", "head", "text", "flags", "message"),
    [
        ("bert", "base", "w4 w5", [], "predicts no next tokens"),
        ("llama", "causal", "", [], "no document has two tokens or more"),
        ("llama", "causal", "w4 w5", ["--targets", "query"], "names no linear layer"),
    ],
)
def test_what_cannot_be_trained_is_one_clear_line(family, head, text, flags, message, tmp_path, capsys):
    (tmp_path / "documents.csv").write_text(f"text\n{text}")
    model = cases.write_checkpoint(tmp_path / "model", family, head)
    with pytest.raises(SystemExit, match="2"):
        lora.main([str(model), str(tmp_path / "documents.csv"), str(tmp_path / "out"), *flags])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not (tmp_path / "out").exists()
