"""A loaded model can be pickled and copied, as multiprocessing and scikit-learn do."""

import copy
import pickle

import pytest
from numpy.testing import assert_array_equal

import jax_ops
from tests.fixtures import decoder_files
from tests.fixtures.encoder_files import PAIRS, TEXTS, altered, loaded

pytestmark = [
    pytest.mark.filterwarnings("ignore:.* truncated to"),
    pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]),
]


@pytest.mark.parametrize(
    "name, use",
    [("bert", lambda model: model.embed(TEXTS)), ("xlm-roberta-reranker", lambda model: model.rerank(*PAIRS[0]))],
    ids=["embed", "rerank"],
)
def test_an_encoder_that_has_run(name, use, clone):
    results, twin = use(loaded(name)), clone(loaded(name))
    assert_array_equal(use(twin), results)
    assert twin.describe() == loaded(name).describe()


def test_a_decoder_that_has_run(clone):
    model, prompts = decoder_files.loaded("llama"), decoder_files.column("llama", "prompt")
    results = model.generate(prompts, decoder_files.NEW_TOKENS)
    assert clone(model).generate(prompts, decoder_files.NEW_TOKENS) == results


def test_a_setting_that_tokenizers_does_not_serialise(clone, tmp_path):
    model = jax_ops.load(altered("bert", tmp_path, files={"tokenizer_config.json": {"split_special_tokens": True}}))
    assert len(model.tokenize("[SEP]")) > len(loaded("bert").tokenize("[SEP]"))
    assert_array_equal(clone(model).tokenize("[SEP]"), model.tokenize("[SEP]"))
