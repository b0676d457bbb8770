"""Writes `release/`: what the release offers and computes, and the checkpoints and states that it stores.

Only the release itself may write it. Copy this folder into a built checkout of the release, and run there, with
PyTorch, transformers and sentence-transformers:

    python -m tests.compatibility.make_record
"""

import contextlib
import io
import json
import re
import shutil
import string
import tempfile
from pathlib import Path

import numpy as np
import orbax.checkpoint
import safetensors.numpy
import torch
import transformers
from flax import nnx
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

from jax_ops import cli
from jax_ops.models import Bert
from tests.compatibility import command, interface, models
from tests.compatibility.release import CHECKPOINTS, RECORD, STATES

LETTERS, MAX_LENGTH = [*string.ascii_lowercase, *",?P"], 48
ROBERTA_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
CHAT_TEMPLATE = "{% for message in messages %}{{ message.role }} {{ message.content }}, {% endfor %}reply"

AUTO_CLASSES = {
    "classifier": transformers.AutoModelForSequenceClassification,
    "reranker": transformers.AutoModelForSequenceClassification,
    "tagger": transformers.AutoModelForTokenClassification,
    "answerer": transformers.AutoModelForQuestionAnswering,
}
LLAMA = {"head_dim": 8, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 12}
DECODER_OPTIONS = {
    "gpt2": {"hidden_size": 16, "num_attention_heads": 2, "n_inner": 12, "n_positions": MAX_LENGTH},
    "llama": LLAMA | {"hidden_size": 8, "max_position_embeddings": MAX_LENGTH},
    "llama-tied-biased": LLAMA
    | {"hidden_size": 8, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "bloom": {"hidden_size": 16, "n_head": 2},
}
STORED_TYPES = {"bert-tagger": "bfloat16", "roberta-tagger": "float16", "bloom": "bfloat16"}


def numbered(tokens):
    return {token: i for i, token in enumerate(tokens)}


def make_tokenizer(family):
    """Its tokens are letters, so that the tables are small and any ids make a text."""
    if family in ("bert", "distilbert"):
        special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        vocab = numbered([*special, *LETTERS, *(f"##{letter}" for letter in string.ascii_lowercase)])
        kind = transformers.BertTokenizer if family == "bert" else transformers.DistilBertTokenizer
        return kind(vocab=vocab, model_max_length=MAX_LENGTH)
    if family == "xlm-roberta":
        vocab = [(token, -1.0) for token in [*ROBERTA_TOKENS, "▁", *LETTERS]]
        return transformers.XLMRobertaTokenizer(vocab=vocab, model_max_length=MAX_LENGTH)
    if family == "roberta":
        vocab = numbered([*ROBERTA_TOKENS, "Ġ", "th", *LETTERS])
        return transformers.RobertaTokenizer(vocab=vocab, merges=[("t", "h")], model_max_length=MAX_LENGTH)
    tokenizer = transformers.GPT2Tokenizer(vocab=numbered(["<|endoftext|>", "Ġ", "th", *LETTERS]), merges=[("t", "h")])
    tokenizer.chat_template = CHAT_TEMPLATE if family == "llama" else None
    return tokenizer


def make_encoder(family, head, vocab_size):
    options = {"vocab_size": vocab_size, "hidden_size": 8, "num_attention_heads": 2}
    options |= {"num_hidden_layers": 1 if head else 2, "max_position_embeddings": MAX_LENGTH + 2}
    options["hidden_dim" if family == "distilbert" else "intermediate_size"] = 12
    if family.endswith("roberta"):
        options |= {"type_vocab_size": 1, "layer_norm_eps": 1e-5}
    if head in ("classifier", "tagger"):
        options["id2label"] = {0: "sad", 1: "calm", 2: "glad"}
    if head == "reranker":
        options["num_labels"] = 1
    config = transformers.AutoConfig.for_model(family, **options)
    return AUTO_CLASSES.get(head, transformers.AutoModel).from_config(config)


def make_decoder(name, family, vocab_size):
    common = {"vocab_size": vocab_size, "bos_token_id": 0, "eos_token_id": 0}
    common["num_hidden_layers"] = 2 if name in ("gpt2", "llama") else 1
    config = transformers.AutoConfig.for_model(family, **common, **DECODER_OPTIONS[name])
    return transformers.AutoModelForCausalLM.from_config(config)


@torch.no_grad()
def write_source(name, folder):
    """A checkpoint of transformers, for the release to read and save."""
    family = re.match("(xlm-)?[a-z2]+", name)[0]
    tokenizer = make_tokenizer(family)
    if name in models.DECODERS:
        model = make_decoder(name, family, len(tokenizer))
    else:
        model = make_encoder(family, name[len(family) + 1 :], len(tokenizer))
    torch.manual_seed(models.NAMES.index(name))
    for key, weight in model.named_parameters():  # no bias of zero and no gain of one, so that a mix-up shows
        is_gain = weight.ndim == 1 and key.endswith("weight")
        weight.copy_(0.3 * torch.randn_like(weight) + is_gain)
    model.save_pretrained(folder)
    if name in models.TASK_CALLS:
        tokenizer.save_pretrained(folder)
    if name == "bert":
        modules = [Transformer(str(folder), max_seq_length=20), Pooling(8, "cls"), Normalize()]
        SentenceTransformer(modules=modules).save(str(folder), create_model_card=False)


def record_module(name):
    with tempfile.TemporaryDirectory() as source:
        write_source(name, Path(source))
        stored = models.DECODERS.get(name, Bert).from_pretrained(source, dtype=STORED_TYPES.get(name, "float32"))
        stored.save_pretrained(CHECKPOINTS / name)
    module = models.load_module(name)
    state = {path: np.asarray(variable[...]) for path, variable in models.flat_state(module).items()}
    safetensors.numpy.save_file(state, STATES / f"{name}.safetensors")
    if name == "bert-classifier":
        with orbax.checkpoint.StandardCheckpointer() as checkpointer:
            checkpointer.save((STATES / f"{name}.orbax").resolve(), nnx.state(module))
        (STATES / f"{name}.orbax" / "commit_success.txt").write_text("")  # a marker, whose text is the absolute path
    record = {"settings": models.module_settings(module), "state": models.state_layout(module)}
    if not name.endswith(("tagger", "answerer", "reranker")):  # the constructor makes no such heads
        record["new_state"] = models.new_state_layout(name)
    return record | {"results": models.module_results(name, module)}


def lines_for_every_flag(task):
    """Each flag and each choice that the help lists, on an empty input, which needs no compiling."""
    with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
        cli.main([task, "--help"])
    values = {"N": "16", "T": "0.5", "K": "3", "P": "0.5", "TEXT": "x", "OUT": "out.jsonl", "NAME": "ascii"}
    for flags, placeholder in re.findall(r"\[(-[\w-]+(?: \| [\w-]+)?) ?([^]]*)\]", text.getvalue()):
        choices = placeholder.strip("{}").split(",") if "{" in placeholder else [values.get(placeholder, "")]
        for flag in set(flags.split(" | ")) - {"-h", "--revision"}:
            times = 2 if flag == "--field" and task in ("rerank", "answer") else 1
            for choice in choices:
                yield f"{task} @{command.MODELS[task]} empty.txt" + f" {flag} {choice}".rstrip() * times


def in_new_folder(function, argument):
    with tempfile.TemporaryDirectory() as folder:
        return function(argument, Path(folder))


def write_json(name, content):
    """An entry a line."""
    rounded = json.loads(json.dumps(content), parse_float=lambda number: round(float(number), 6))
    lines = (f"{json.dumps(key)}: {json.dumps(value, separators=(',', ':'))}" for key, value in rounded.items())
    (RECORD / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main():
    shutil.rmtree(RECORD, ignore_errors=True)
    STATES.mkdir(parents=True)
    write_json("modules", {name: record_module(name) for name in models.NAMES})
    write_json("tasks", {name: models.task_results(name) for name in models.TASK_CALLS})
    for package in interface.PACKAGES:
        write_json(package, interface.describe_package(package))
    write_json("instances", interface.describe_instances())
    write_json("command", {line: in_new_folder(command.run, line) for line in command.LINES})
    flags = {task: sorted(lines_for_every_flag(task)) for task in command.MODELS}
    accepted = lambda line: in_new_folder(command.run, line)["status"] == 0
    write_json("flags", {task: list(filter(accepted, lines)) for task, lines in flags.items()})
    statuses = {name: in_new_folder(command.status_after_signal, name) for name in ("SIGINT", "SIGTERM")}
    write_json("statuses", statuses | {"closed output": command.status_with_closed_output()})


if __name__ == "__main__":
    main()
