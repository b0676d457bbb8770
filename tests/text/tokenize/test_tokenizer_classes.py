import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose
from tokenizers import Tokenizer

import jax_ops
from jax_ops.checkpoint.reading import Checkpoint
from jax_ops.text.assembly import tokenizer_settings
from jax_ops.text.tokenize.classes import CLASSES
from jax_ops.text.tokenize.starts import Encoder
from jax_ops.text.tokenize.template import Template
from jax_ops.text.tokenize.word_piece import WordPiece
from tests.fixtures import tokenizer_cases as cases
from tests.fixtures.encoder_files import altered
from tests.fixtures.tokenizer_cases import case, recorded
from tests.text.tokenize.reading import tokenizer_of


def checkpoint_of(files, folder):
    return Checkpoint(cases.write(files, folder))


def ids_of(tokenizer, texts=cases.TEXTS):
    return [tokenizer.encode(text).ids for text in texts]


def assert_equals_transformers(checkpoint, texts, want):
    with warnings.catch_warnings(action="error"):
        tokenizer = tokenizer_of(checkpoint)
    assert ids_of(tokenizer, texts) == want["ids"]
    assert tokenizer.decode_batch(want["ids"], skip_special_tokens=False) == want["decoded"]
    pair = tokenizer.encode(*cases.PAIR)
    assert pair.ids == want["pair"]
    assert (pair.type_ids if tokenizer_settings(checkpoint).gives_token_types else None) == want["types"]

    encoder, template = Encoder(tokenizer), Template(checkpoint, tokenizer, token_types=False)
    for _ in "with new characters", "with known ones":
        assert [template.single(ids).tolist() for ids in encoder.starts(texts, 200)] == want["ids"]


@pytest.mark.parametrize("name", cases.TOKENIZERS)
def test_ids_and_text_equal_transformers(name, tmp_path):
    checkpoint = checkpoint_of(cases.TOKENIZERS[name], tmp_path)
    assert_equals_transformers(checkpoint, cases.TEXTS, recorded("tokenizers")[name])


@pytest.mark.hub
@pytest.mark.parametrize("name", cases.HUB)
def test_real_tokenizers_equal_transformers(name):
    assert_equals_transformers(Checkpoint(name), cases.HUB_TEXTS, recorded("hub")[name])


def test_every_class_has_a_case():
    named = {str(files["tokenizer_config.json"]["tokenizer_class"]) for files in cases.TOKENIZERS.values()}
    assert {name.removesuffix("Fast") for name in named} >= CLASSES.keys()


@pytest.mark.parametrize(
    "name", ["bert: plain", "bert: bare", "bert: split_special_tokens", "distilbert: plain", "mpnet: plain"]
)
def test_ordinary_word_pieces_take_the_fast_path(name, tmp_path):
    assert WordPiece.fits(tokenizer_of(checkpoint_of(cases.TOKENIZERS[name], tmp_path)))


@pytest.mark.filterwarnings("ignore:.* truncated to")
@pytest.mark.parametrize("name", cases.TASKS)
def test_a_task_follows_the_checkpoints_settings(name, tmp_path):
    task, encoder, files = cases.TASKS[name]
    model = jax_ops.load(altered(encoder, tmp_path, files=files), dtype="float32")
    sides = list(zip(*cases.TASK_PAIRS, strict=True))
    run = {
        "embed": lambda: model.embed(cases.TASK_TEXTS)[:, :8],
        "rerank": lambda: model.rerank(*sides),
        "answer": lambda: [answer.score for answer in model.answer(*sides)],
        "classify": lambda: [list(result.probabilities.values()) for result in model.classify(cases.TASK_TEXTS)],
    }
    assert_allclose(np.array(run[task]()), recorded("tasks")[name], atol=1e-5)


@pytest.mark.parametrize(
    "files, message",
    [
        (case("bert", tokenizer_class="FunnelTokenizerFast"), "class FunnelTokenizer is not known"),
        (case("xlm-roberta", tokenizer_class="BertTokenizer"), "class BertTokenizer is for another kind"),
        (case("gpt2", tokenizer_class="LlamaTokenizerFast"), "class LlamaTokenizer is for another kind"),
    ],
)
def test_a_class_that_cannot_be_followed_leaves_the_file_as_it_is_with_a_warning(files, message, tmp_path):
    with pytest.warns(UserWarning, match=f"{message}.* may give other ids"):
        tokenizer = tokenizer_of(checkpoint_of(files, tmp_path))
    assert ids_of(tokenizer) == ids_of(Tokenizer.from_file(str(tmp_path / "tokenizer.json")))


def test_bare_byte_pairs_of_an_unknown_class_load_with_a_warning(tmp_path):
    checkpoint = checkpoint_of(case("gpt2", bare=True, tokenizer_class="CodeGenTokenizer"), tmp_path)
    with pytest.warns(UserWarning, match="read as a GPT2Tokenizer, not a CodeGenTokenizer"):
        assert ids_of(tokenizer_of(checkpoint)) == recorded("tokenizers")["gpt2: bare"]["ids"]


def test_a_repository_that_is_known_to_misname_its_class_needs_no_warning(tmp_path):
    checkpoint = checkpoint_of(case("bloom", tokenizer_class="LlamaTokenizerFast"), tmp_path)
    checkpoint.name = "deepseek-ai/DeepSeek-R1-Distill-Llama-8B"
    assert_equals_transformers(checkpoint, cases.TEXTS, recorded("tokenizers")["bloom: plain"])


def test_an_added_token_that_cannot_have_its_id_is_a_warning(tmp_path):
    checkpoint = checkpoint_of(case("bert", files={"added_tokens.json": {"[sku]": 999}}), tmp_path)
    with pytest.warns(UserWarning, match=r"'\[sku\]' cannot have the id 999"):
        assert ids_of(tokenizer_of(checkpoint)) == recorded("tokenizers")["bert: added_tokens.json"]["ids"]


LEFT = {"direction": "Left", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
FAULTS = {
    "do_lower_case must be true, false or null, got 'no'": {"tokenizer_config.json": {"do_lower_case": "no"}},
    "model_input_names must be a list": {"tokenizer_config.json": {"model_input_names": "input_ids"}},
    "cls_token holds 7, which is not a token": {"tokenizer_config.json": {"cls_token": 7}},
    "BertTokenizer needs a sep_token": {"tokenizer_config.json": {"sep_token": None}},
    "added_tokens_decoder must be a JSON object": {"tokenizer_config.json": {"added_tokens_decoder": [1]}},
    "added_tokens.json holds 'x', which is not an id": {"added_tokens.json": {"a": "x"}},
    "added_tokens must be a list": {"tokenizer.json": {"added_tokens": 3}},
    'it has no "model"': {"tokenizer.json": "{}"},
    "lacks the token [UNK]": {"tokenizer.json": None, "vocab.txt": "a\nb"},
    "truncation_side = 'left'": {"tokenizer.json": {"truncation": LEFT}},
    "tokenizer_args must be a JSON object": {"sentence_bert_config.json": {"tokenizer_args": 3}},
    "default_prompt_name is 'absent'": {"config_sentence_transformers.json": {"default_prompt_name": "absent"}},
    "BertJapaneseTokenizer is not supported without": {
        "tokenizer.json": None,
        "vocab.txt": "a",
        "tokenizer_config.json": {"tokenizer_class": "BertJapaneseTokenizer"},
    },
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_faulty_setting_is_one_line_that_names_it(message, tmp_path):
    with pytest.raises(ValueError) as error:
        jax_ops.load(altered("bert", tmp_path, files=FAULTS[message]))
    assert message in str(error.value)
    assert "\n" not in str(error.value)
