"""Fine-tunes a classifier on packed batches from a CSV file, on all devices, and saves it.

    python examples/finetune.py sentence-transformers/all-MiniLM-L6-v2 reviews.csv classifier

The file has a header with the columns `text` and `label`, and is read as the command `jax-ops` reads it.
"""

import argparse
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from tqdm import tqdm

import jax_ops
from jax_ops import Ragged, models
from jax_ops.cli.lines import Lines
from jax_ops.cli.records import read_records

Targets = Any  # a pytree of integer arrays, with an element for each sequence
Batch = tuple[Ragged, Targets]
# On one device's share of a batch: `(model, ids, targets, dropout key or None)` to losses, and which of them count.
Losses = Callable[[nnx.Module, Ragged, Targets, jax.Array | None], tuple[jax.Array, jax.Array]]
Step = Callable[[nnx.Module, optax.OptState, Batch, jax.Array | None], tuple[nnx.Module, optax.OptState, jax.Array]]


def classifier_losses(
    model: nnx.Module, ids: Ragged, classes: jax.Array, key: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    keys = [None, None] if key is None else jax.random.split(key)
    logits = model.classify(model(ids, dropout_key=keys[0]), dropout_key=keys[1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, classes.clip(0)), classes >= 0


def place_batch(mesh: Mesh, ids: Ragged, index: np.ndarray, targets: Targets) -> Batch:
    """One packed buffer for each device, and the targets of each slot in it: -1 where the slot is empty."""
    targets = jax.tree.map(lambda column: np.where(index >= 0, column[index], -1), targets)
    return jax.device_put((ids, targets), NamedSharding(mesh, P("data")))


def make_step(
    mesh: Mesh,
    optimizer: optax.GradientTransformation,
    losses: Losses = classifier_losses,
    trained: type[nnx.Param] = nnx.Param,
) -> Step:
    """`step(model, optimizer state, batch, dropout key or None)`, which gives the first two anew, and the loss."""

    # The model is replicated, so differentiating through shard_map sums its gradient over the devices.
    @functools.partial(jax.shard_map, mesh=mesh, in_specs=(P(), P("data"), P()), out_specs=P())
    def mean_loss(model: nnx.Module, batch: Batch, key: jax.Array | None) -> jax.Array:
        key = None if key is None else jax.random.fold_in(key, jax.lax.axis_index("data"))
        values, counted = losses(model, *jax.tree.map(lambda x: x[0], batch), key)
        return jax.lax.psum(values.sum(where=counted), "data") / jax.lax.psum(counted.sum(), "data")

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(
        model: nnx.Module, state: optax.OptState, batch: Batch, key: jax.Array | None
    ) -> tuple[nnx.Module, optax.OptState, jax.Array]:
        graph, weights, frozen = nnx.split(model, trained, ...)
        loss, gradients = jax.value_and_grad(lambda w: mean_loss(nnx.merge(graph, w, frozen), batch, key))(weights)
        updates, state = optimizer.update(gradients, state, weights)
        return nnx.merge(graph, optax.apply_updates(weights, updates), frozen), state, loss

    return step


def train(
    model: nnx.Module,
    columns: Sequence[Sequence[np.ndarray]],
    targets: Targets,
    losses: Losses,
    options: argparse.Namespace,
    trained: type[nnx.Param] = nnx.Param,
) -> nnx.Module:
    """AdamW on the weights of the kind `trained`, on all devices."""
    mesh = Mesh(jax.devices(), ("data",))
    batches = models.PackedBatches(
        *columns, batch_tokens=options.batch_tokens, num_devices=mesh.size, epochs=options.epochs, seed=options.seed
    )
    schedule = optax.warmup_cosine_decay_schedule(0, options.learning_rate, len(batches) // 10, len(batches))
    is_matrix = lambda weights: jax.tree.map(lambda weight: weight.ndim > 1, weights)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, weight_decay=0.01, mask=is_matrix))
    model, state = jax.device_put((model, optimizer.init(nnx.state(model, trained))), NamedSharding(mesh, P()))
    step, key, loss = make_step(mesh, optimizer, losses, trained), jax.random.key(options.seed), None

    for number, (ids, index) in enumerate(progress := tqdm(batches, unit="step")):
        previous = loss
        model, state, loss = step(model, state, place_batch(mesh, ids, index, targets), jax.random.fold_in(key, number))
        if previous is not None:  # waiting for this step's loss would leave the devices idle while we pack the next
            progress.set_postfix(loss=f"{previous:.3f}", refresh=False)
    if not np.isfinite(loss):
        raise SystemExit("the loss is not finite, so nothing was saved: lower --learning-rate")
    return model


def fast_dtype() -> str:
    return "float32" if jax.default_backend() == "cpu" else "bfloat16"


def read_columns(options: argparse.Namespace, *names: str, filled: Sequence[str] = ()) -> list[list[str]]:
    """The columns that the flags `--NAME-column` choose. Those that must be `filled` may have no blank cell."""
    fields, columns = [getattr(options, f"{name}_column") for name in names], [[] for _ in names]
    with open(options.data, "rb") as file:
        try:
            lines = Lines(file, options.data, options.encoding)
            for record in read_records(lines, fields, format="csv", quotes=not options.no_quotes):
                for name, column, cell in zip(names, columns, map(str, record.values), strict=True):
                    if name in filled and not cell.strip():
                        raise lines.error(record.line, f"has no {name}")
                    column.append(cell)
        except ValueError as error:
            raise ValueError(str(error).replace("--field", " or ".join(f"--{name}-column" for name in names))) from None
    return columns


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def make_parser(description: str, *columns: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("data", help="the CSV file")
    parser.add_argument("output", help="the folder to save the model in")
    for column in columns:
        parser.add_argument(f"--{column}-column", default=column)
    parser.add_argument("--encoding", help="the file's; by default it is detected")
    parser.add_argument("--no-quotes", action="store_true", help="quotation marks in the file are ordinary characters")
    parser.add_argument("--epochs", type=positive, default=3)
    parser.add_argument("--learning-rate", type=float, default=5e-5)
    parser.add_argument("--batch-tokens", type=positive, default=2048, help="in one step, over all devices")
    parser.add_argument("--max-length", type=positive, help="longer texts are cut; by default the model's limit")
    parser.add_argument("--seed", type=int, default=0)
    return parser


@contextlib.contextmanager
def preparing(parser: argparse.ArgumentParser, output: str) -> Iterator[None]:
    """Turns bad input into one line, and then makes the folder, to fail now rather than after the training."""
    try:
        yield
        Path(output).mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{error}\n")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser(__doc__, "text", "label")
    options = parser.parse_args(arguments)
    with preparing(parser, options.output):
        texts, labels = read_columns(options, "text", "label", filled=["label"])
        names, classes = np.unique([label.strip() for label in labels], return_inverse=True)
        if len(names) < 2:
            raise ValueError(f"{options.data}: a classifier needs two labels or more, got {names.tolist()}")
        sequences = jax_ops.load(options.model).tokenize(texts, max_length=options.max_length)
        model = models.from_pretrained(
            options.model, dtype=fast_dtype(), param_dtype="float32", labels=names.tolist(), rngs=nnx.Rngs(options.seed)
        )
    train(model, [sequences], classes, classifier_losses, options).save_pretrained(options.output)


if __name__ == "__main__":
    main()
