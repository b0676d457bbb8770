"""Fine-tunes a classifier on packed batches from a CSV file, on all devices, and saves it.

    python examples/finetune.py sentence-transformers/all-MiniLM-L6-v2 reviews.csv classifier

The file has a header with the columns `text` and `label`, and is read as the command `jax-ops` reads it.
"""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.typing import ArrayLike
from tqdm import tqdm

import jax_ops
from jax_ops import Ragged
from jax_ops.cli.lines import Lines
from jax_ops.cli.records import read_records
from jax_ops.models import Bert, pack_for_devices

Batch = tuple[Ragged, jax.Array]
Step = Callable[[Bert, optax.OptState, Batch, jax.Array | None], tuple[Bert, optax.OptState, jax.Array]]


def read_examples(options: argparse.Namespace) -> tuple[list[str], list[str]]:
    path, columns = options.data, [options.text_column, options.label_column]
    texts, labels = [], []
    with open(path, "rb") as file:
        lines = Lines(file, path, options.encoding)
        for record in read_records(lines, columns, format="csv", quotes=not options.no_quotes):
            text, label = map(str, record.values)
            if not label.strip():
                raise lines.error(record.line, "has no label")
            texts.append(text)
            labels.append(label.strip())
    if len(set(labels)) < 2:
        raise ValueError(f"{path}: a classifier needs two labels or more, got {sorted(set(labels))}")
    return texts, labels


def shuffled_batches(lengths: Sequence[int], budget: int, rng: np.random.Generator) -> Iterator[list[int]]:
    """One epoch, as the numbers of the examples in batches of at most `budget` tokens."""
    batch: list[int] = []
    tokens = 0
    for i in rng.permutation(len(lengths)).tolist():
        if tokens + lengths[i] > budget:
            yield batch
            batch, tokens = [], 0
        batch.append(i)
        tokens += lengths[i]
    yield batch


def common_sizes(batches: Sequence[list[int]], lengths: Sequence[int], budget: int, devices: int) -> dict[str, int]:
    """Sizes that fit every batch, so that one program serves all. A device gets at most a text beyond its share."""
    capacity = (budget - max(lengths)) // devices + max(lengths)
    capacity += -capacity % 128  # or XLA copies the activations, to split the weights' gradients evenly
    return {"capacity": capacity, "max_sequences": max(map(len, batches)), "max_len": max(lengths)}


def place_batch(mesh: Mesh, sequences: Sequence[ArrayLike], classes: np.ndarray, **sizes: int) -> Batch:
    """One packed buffer for each device, and the class of each slot in it: -1 where the slot is empty."""
    ids, index = pack_for_devices(sequences, mesh.size, **sizes)
    return jax.device_put((ids, np.where(index >= 0, classes[index], -1)), NamedSharding(mesh, P("data")))


def make_step(mesh: Mesh, optimizer: optax.GradientTransformation) -> Step:
    """`step(model, optimizer state, batch, dropout key or None)`, which gives the first two anew, and the loss."""

    # The model is replicated, so differentiating through shard_map sums its gradient over the devices.
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(), P("data"), P()), out_specs=P())
    def mean_loss(model: Bert, batch: Batch, key: jax.Array | None) -> jax.Array:
        ids, classes = jax.tree.map(lambda x: x[0], batch)
        keys = [None, None] if key is None else jax.random.split(jax.random.fold_in(key, jax.lax.axis_index("data")))
        logits = model.classify(model(ids, dropout_key=keys[0]), dropout_key=keys[1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, classes.clip(0))
        return jax.lax.psum(losses.sum(where=classes >= 0), "data") / jax.lax.psum((classes >= 0).sum(), "data")

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(
        model: Bert, state: optax.OptState, batch: Batch, key: jax.Array | None
    ) -> tuple[Bert, optax.OptState, jax.Array]:
        loss, gradients = jax.value_and_grad(mean_loss)(model, batch, key)
        updates, state = optimizer.update(gradients, state, model)
        return optax.apply_updates(model, updates), state, loss

    return step


def train(model: Bert, sequences: Sequence[np.ndarray], classes: np.ndarray, options: argparse.Namespace) -> Bert:
    mesh, lengths = Mesh(jax.devices(), ("data",)), [len(ids) for ids in sequences]
    rng, budget = np.random.default_rng(options.seed), max(options.batch_tokens, *lengths)
    batches = [batch for _ in range(options.epochs) for batch in shuffled_batches(lengths, budget, rng)]
    sizes = common_sizes(batches, lengths, budget, mesh.size)

    schedule = optax.warmup_cosine_decay_schedule(0, options.learning_rate, len(batches) // 10, len(batches))
    is_matrix = lambda weights: jax.tree.map(lambda weight: weight.ndim > 1, weights)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, weight_decay=0.01, mask=is_matrix))
    model, state = jax.device_put((model, optimizer.init(model)), NamedSharding(mesh, P()))
    step, key, loss = make_step(mesh, optimizer), jax.random.key(options.seed), None

    for number, batch in enumerate(progress := tqdm(batches, unit="step")):
        placed = place_batch(mesh, [sequences[i] for i in batch], classes[batch], **sizes)
        previous = loss
        model, state, loss = step(model, state, placed, jax.random.fold_in(key, number))
        if previous is not None:  # waiting for this step's loss would leave the devices idle while we pack the next
            progress.set_postfix(loss=f"{previous:.3f}", refresh=False)
    if not np.isfinite(loss):
        raise SystemExit("the loss is not finite, so nothing was saved: lower --learning-rate")
    return model


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("data", help="the CSV file")
    parser.add_argument("output", help="the folder to save the model in")
    parser.add_argument("--text-column", default="text")
    parser.add_argument("--label-column", default="label")
    parser.add_argument("--encoding", help="the file's; by default it is detected")
    parser.add_argument("--no-quotes", action="store_true", help="quotation marks in the file are ordinary characters")
    parser.add_argument("--epochs", type=positive, default=3)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--batch-tokens", type=positive, default=2048, help="in one step, over all devices")
    parser.add_argument("--max-length", type=positive, help="longer texts are cut; by default the model's limit")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)

    try:
        texts, labels = read_examples(options)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{error}\n".replace("--field", "--text-column or --label-column"))
    names, classes = np.unique(labels, return_inverse=True)
    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    try:
        sequences = jax_ops.load(options.model).tokenize(texts, max_length=options.max_length)
        model = Bert.from_pretrained(
            options.model, dtype=dtype, param_dtype=jnp.float32, labels=names.tolist(), rngs=nnx.Rngs(options.seed)
        )
        Path(options.output).mkdir(parents=True, exist_ok=True)  # fails now, rather than after the training
    except (OSError, ValueError) as error:
        parser.exit(2, f"{error}\n")
    train(model, sequences, classes, options).save_pretrained(options.output)


if __name__ == "__main__":
    main()
