"""Command lines, and what a script gets from them: the exit status, and the output."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np

from jax_ops.cli import main
from tests.compatibility.release import CHECKPOINTS, array_record

FILES = {
    "empty.txt": b"",
    "texts.txt": b"the ferry is late\n\nPlums, pears and a fig?\n",
    "texts.jsonl": b'{"id": 7, "text": "the ferry is late"}\n{"id": "b", "text": "a fig"}\n',
    "reviews.csv": b'id,review\nr1,"late, again"\nr2,a fig\n',
    "pairs.tsv": b"query\tpassage\nwho is late\tthe ferry is late\nwho is late\ta fig\n",
    "questions.jsonl": b'{"question": "who is late", "context": "the ferry is late"}\n',
    "prompts.jsonl": b'{"id": 1, "prompt": "the ferry"}\n{"id": 2, "prompt": [{"role": "user", "content": "hi"}]}\n',
    "quoted.dat": b'a\tb\n"who is\tthe ferry\n',
    "table.dat": b"text,other\nthe ferry,late\n",
    "braces.dat": b'{"text": "a fig"}\n',
    "wide.dat": "a fig\n".encode("cp037"),
    "broken.jsonl": b'{"text": "a fig"}\n{"other": 1}\n',
}
MODELS = {
    "embed": "bert",
    "rerank": "bert-reranker",
    "answer": "roberta-answerer",
    "classify": "distilbert-classifier",
    "generate": "llama",
}

# A word after @ is a checkpoint, and `< FILE` is standard input. Lines that differ only in how they read or write
# share their compiled programs.
LINES = [
    "embed @bert texts.txt --dtype float32",
    "embed @bert --dtype float32 < texts.jsonl",
    "embed @bert - --dtype float32 --output out.jsonl < texts.txt",
    "embed @bert texts.txt --dtype float32 -o out.npy",
    "embed @bert braces.dat --dtype float32 --format text",
    "embed @bert braces.dat --dtype float32 --format jsonl",
    "embed @bert table.dat --dtype float32 --format csv",
    "embed @bert wide.dat --dtype float32 --encoding cp037",
    "embed @bert texts.txt --dtype float32 --prefix 'query ' --max-length 12 --pooling max --no-normalize",
    "rerank @bert-reranker pairs.tsv --dtype float32",
    "rerank @bert-reranker quoted.dat --dtype float32 --format tsv --no-quotes --field b --field a",
    "answer @roberta-answerer questions.jsonl --dtype float32",
    "classify @distilbert-classifier texts.jsonl --dtype float32",
    "classify @distilbert-classifier --field review reviews.csv --dtype float32",
    "generate @llama prompts.jsonl --dtype float32 --max-new-tokens 5",
    "generate @llama prompts.jsonl --dtype float32 --max-new-tokens 5 --temperature 2 --top-k 1 --seed 3",
    "info",
    "info @bert --dtype float16 --max-batch-tokens 100",
    "info @distilbert-classifier --dtype float32 --max-batch-tokens 100",
    "info @llama --dtype bfloat16 --max-batch-tokens 100",
    # Mistakes.
    "",
    "translate @bert texts.txt",
    "embed",
    "embed @bert texts.txt --no-such-flag",
    "embed @bert texts.txt --pooling median",
    "embed @bert absent.txt",
    "embed ./absent texts.txt",
    "embed @bert broken.jsonl",
    "embed @bert texts.txt --revision main",
    "classify @bert texts.txt",
    "generate @llama texts.txt --max-new-tokens many",
]
_MACHINE_FACTS = ("jax_ops", "jax", "devices", "kernels")  # of `info`, whose values are not the release's to keep


def run(line, folder):
    """Runs the line in `folder`, on the `FILES`."""
    for name, content in FILES.items():
        (folder / name).write_bytes(content)
    line, _, source = line.partition(" < ")
    words = [str(CHECKPOINTS / word[1:]) if word.startswith("@") else word for word in shlex.split(line)]
    with (
        contextlib.chdir(folder),
        open(source or "empty.txt", encoding="utf-8") as stdin,
        open("stdout", "w", encoding="utf-8") as stdout,
        mock.patch.object(sys, "stdin", stdin),
        contextlib.redirect_stdout(stdout),
    ):
        status = main(words)
    if status:
        return {"status": status}
    printed = (folder / "stdout").read_text("utf-8")
    result = {"status": status, "stdout": _facts(printed) if words[0] == "info" else _json_lines(printed)}
    if "out.jsonl" in words:
        result["file"] = _json_lines((folder / "out.jsonl").read_text("utf-8"))
    if "out.npy" in words:
        result["file"] = array_record(np.load(folder / "out.npy"))
    return result


def _json_lines(text):
    return [json.loads(line) for line in text.splitlines()]


def _facts(text):
    facts = {name: value.strip() for name, _, value in (line.partition(":") for line in text.splitlines())}
    if "tasks" in facts:
        facts["tasks"] = dict.fromkeys(facts["tasks"].split(", "))  # as keys, because a model may gain tasks
    return {name: "" if name in (*_MACHINE_FACTS, "model") else value for name, value in facts.items()}


# A job in the background inherits an ignored SIGINT, so this puts back what a terminal gives.
_PROGRAM = """import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
from jax_ops.cli import main
sys.exit(main())"""


def status_after_signal(name, folder):
    """The command is stopped while it waits for its input."""
    os.mkfifo(fifo := Path(folder, "input"))
    with subprocess.Popen([sys.executable, "-c", _PROGRAM, "embed", CHECKPOINTS / "bert", fifo]) as process:
        while not (writer := _open_if_read(fifo)):
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(0.05)
        with writer:
            process.send_signal(signal.Signals[name])
        return _as_shell_status(process.wait())


def status_with_closed_output():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        return _as_shell_status(subprocess.run([sys.executable, "-c", _PROGRAM, "info"], stdout=pipe).returncode)


def _open_if_read(fifo):
    try:
        return open(os.open(fifo, os.O_WRONLY | os.O_NONBLOCK), "wb")
    except OSError:  # it has no reader yet
        return None


def _as_shell_status(code):
    return 128 - code if code < 0 else code
