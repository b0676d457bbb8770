"""A BERT checkpoint with random weights and the corpus's vocabulary, so that `embed` is timed without a network."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import corpus
from benchmarks.cases.models.encoder_shapes import CONFIGS

MAX_LENGTHS = {"minilm": 256, "bert-base": 512}  # those of all-MiniLM-L6-v2 and bert-base-uncased


def write(model: str, folder: Path) -> None:
    import jax
    from flax import nnx

    from jax_ops.models import Bert

    shapes = nnx.eval_shape(lambda: Bert(CONFIGS[model] | {"vocab_size": corpus.VOCAB_SIZE}, rngs=nnx.Rngs(0)))
    rng = np.random.default_rng(0)  # on the host, so that the weights do not count towards the peak memory

    def draw(path: Any, weight: Any) -> np.ndarray:
        return (rng.random(weight.shape, np.float32) - 0.5) * 0.1 + ("norm.weight" in jax.tree_util.keystr(path))

    jax.tree.map_with_path(draw, shapes).save_pretrained(folder)
    (folder / "vocab.txt").write_text("\n".join(corpus.vocabulary()) + "\n")
    settings = {"tokenizer_class": "BertTokenizer", "model_max_length": MAX_LENGTHS[model]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
