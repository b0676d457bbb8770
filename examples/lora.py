"""Trains LoRA adapters for a decoder on packed documents, on all devices, and saves them as PEFT reads them.

    python examples/lora.py distilbert/distilgpt2 documents.csv adapter

The file has a header with the column `text`. Documents lie end to end in one buffer, and each sees only itself.
"""

import argparse
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from finetune import fast_dtype, make_parser, positive, preparing, read_columns, train
from flax import nnx

import jax_ops
from jax_ops import Ragged, models


def next_token_losses(model: nnx.Module, ids: Ragged, _: None, key: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    logits = model.logits(model(ids, dropout_key=key)).values.astype(jnp.float32)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits[:-1], ids.values[1:])
    return losses, ids.position_ids[1:] > 0  # no token predicts the first of another document, or a spare row


def tokenize(model: nnx.Module, texts: list[str], options: argparse.Namespace) -> list[np.ndarray]:
    """A document that was not cut gets an end token, so that the model learns to stop."""
    loaded = jax_ops.load(model)
    if "generate" not in loaded.tasks:
        raise ValueError(f"{options.model}: this model predicts no next tokens")
    limit, end = options.max_length or loaded.describe()["max_length"], np.array(model.eos_ids[:1], np.int32)
    documents = [np.append(ids, end)[:limit] for ids in loaded.tokenize(texts, limit)]
    return [ids for ids in documents if len(ids) > 1]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, "text")
    parser.set_defaults(learning_rate=3e-4)
    parser.add_argument("--rank", type=positive, default=8)
    parser.add_argument("--alpha", type=float, default=16)
    parser.add_argument("--targets", nargs="+", help="PEFT's target_modules; by default the blocks' linear layers")
    options = parser.parse_args(arguments)
    with preparing(parser, options.output):
        (texts,) = read_columns(options, "text")
        model = models.from_pretrained(options.model, dtype=fast_dtype())  # frozen weights need no float32 copy
        documents = tokenize(model, texts, options)
        if not documents:
            raise ValueError(f"{options.data}: no document has two tokens or more")
        targets = "all-linear" if options.targets == ["all-linear"] else options.targets
        model = models.add_lora(model, options.rank, options.alpha, targets, rngs=nnx.Rngs(options.seed))
    train(model, [documents], None, next_token_losses, options, nnx.LoRAParam).save_adapter(options.output)


if __name__ == "__main__":
    main()
