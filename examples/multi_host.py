"""Embeds texts and takes a training step over several hosts. Start it once on each:

    python examples/multi_host.py MODEL --coordinator HOST:PORT --processes 2 --process-id 0    # on HOST
    python examples/multi_host.py MODEL --coordinator HOST:PORT --processes 2 --process-id 1

Without a coordinator it runs as one process, and gives the same results.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
import optax
from finetune import make_step, place_batch
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops
from jax_ops.models import Bert, pack_for_devices

LABELS = ["bad", "good"]
EXAMPLES = [
    ("What a wonderful concert that was!", 1),
    ("The soup was cold, and the bread was older than the table.", 0),
    ("Lovely.", 1),
    ("We waited an hour in the rain for a train that never came.", 0),
    ("The tailor mended my coat before noon and would take nothing for it.", 1),
    ("Never again.", 0),
    ("A quiet room with a view of the river.", 1),
]


def embed(embed_here: Callable[[list[str]], np.ndarray], texts: Sequence[str]) -> np.ndarray:
    """Each host embeds every nth text on its own devices, and then all receive all the results."""
    hosts = jax.process_count()
    padded = [*texts, *[""] * (-len(texts) % hosts)]  # the shares must have one shape
    shares = multihost_utils.process_allgather(embed_here(padded[jax.process_index() :: hosts]))
    return shares.swapaxes(0, 1).reshape(len(padded), -1)[: len(texts)]


def train_one_step(model: Bert, sequences: Sequence[np.ndarray], classes: np.ndarray) -> tuple[Bert, float]:
    """The step of finetune.py, on the devices of all hosts. Every host packs the batch, and places its own part."""
    mesh, optimizer = Mesh(jax.devices(), ("data",)), optax.sgd(0.01)
    model = jax.device_put(jax.device_get(model), NamedSharding(mesh, P()))
    batch = place_batch(mesh, *pack_for_devices(sequences, mesh.size), classes)
    model, _, loss = make_step(mesh, optimizer)(model, optimizer.init(model), batch, None)
    return jax.device_get(model), float(loss)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("--coordinator", help="where process 0 listens, as HOST:PORT")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--process-id", type=int, default=0)
    parser.add_argument("--output", type=Path, help="a folder in which process 0 saves the model and embeddings.npy")
    options = parser.parse_args(arguments)
    if options.coordinator:
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.process_id,
            coordinator_bind_address=options.coordinator,
            cluster_detection_method="deactivate",
        )
    elif options.processes > 1:
        parser.error("several processes need a --coordinator")

    texts, classes = zip(*EXAMPLES, strict=True)
    encoder = jax_ops.load(options.model)
    embeddings = embed(encoder.embed, texts)
    model = Bert.from_pretrained(options.model, labels=LABELS)
    model, loss = train_one_step(model, encoder.tokenize(texts), np.array(classes))

    if jax.process_index() == 0:
        print(f"processes: {jax.process_count()}, devices: {jax.device_count()}")
        print(f"embeddings of shape {embeddings.shape}, loss {loss:.4f}")
        if options.output:
            model.save_pretrained(options.output)
            np.save(options.output / "embeddings.npy", embeddings)


if __name__ == "__main__":
    main()
