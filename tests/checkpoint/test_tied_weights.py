"""Of two tied weights, a file may keep either."""

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jax_ops.models import Bert, Bloom, Gpt2, Llama
from tests.fixtures import decoder_files
from tests.fixtures.encoder_files import altered

MISSING = r"the weight \S+\.weight is missing"


def weights_of(model):
    return [np.asarray(leaf) for leaf in jax.tree.leaves(model)]


def keep_embeddings_as(name, folder):
    tensors = load_file(folder / "model.safetensors")
    [stored] = [key for key in tensors if key.endswith(("wte.weight", "embed_tokens.weight", "word_embeddings.weight"))]
    embeddings = tensors.pop(stored)
    save_file(tensors | {name: embeddings}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("family, kind", [("gpt2", Gpt2), ("llama", Llama), ("bloom", Bloom)])
def test_a_decoder_reads_its_embeddings_from_the_output_matrix(family, kind, tmp_path):
    copy = lambda tied: decoder_files.copy(family, tmp_path, tie_word_embeddings=tied)
    usual = kind.from_pretrained(copy(True))
    usual.output = None
    model = kind.from_pretrained(keep_embeddings_as("lm_head.weight", copy(True)))
    np.testing.assert_equal(weights_of(model), weights_of(usual))
    with pytest.raises(ValueError, match=MISSING):
        kind.from_pretrained(keep_embeddings_as("lm_head.weight", copy(False)))


@pytest.mark.parametrize(
    "name, matrix",
    [
        ("bert", "cls.predictions.decoder.weight"),
        ("distilbert-answerer", "vocab_projector.weight"),
        ("roberta-masked", "lm_head.decoder.weight"),
    ],
)
def test_an_encoder_reads_its_embeddings_from_the_head_for_masked_tokens(name, matrix, tmp_path):
    usual = Bert.from_pretrained(folder := altered(name, tmp_path / "tied"))
    np.testing.assert_equal(weights_of(Bert.from_pretrained(keep_embeddings_as(matrix, folder))), weights_of(usual))
    with pytest.raises(ValueError, match=MISSING):
        Bert.from_pretrained(keep_embeddings_as(matrix, altered(name, tmp_path, tie_word_embeddings=False)))
