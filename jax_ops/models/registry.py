"""Finds the class for a checkpoint."""

import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jax_ops.checkpoint.reading import Checkpoint, Source
from jax_ops.models.decoder import Decoder
from jax_ops.models.encoder import Encoder
from jax_ops.models.family import Family
from jax_ops.models.heads import HeadName, Labels


def find_family(checkpoint: Checkpoint) -> tuple[type[Encoder] | type[Decoder], Family]:
    """Among the classes that were defined with `families`. A user's subclass of one of them does not replace it."""
    classes: list[type[Encoder] | type[Decoder]] = [*Encoder.__subclasses__(), *Decoder.__subclasses__()]
    known = {name: (kind, family) for kind in classes for name, family in kind._families.items()}
    if checkpoint.model_type not in known:
        supported = ", ".join(sorted(known))
        raise checkpoint.error(f"the model type {checkpoint.model_type!r} is not supported, only {supported}")
    return known[checkpoint.model_type]


def from_pretrained(
    source: Source | Checkpoint,
    revision: str | None = None,
    dtype: DTypeLike = jnp.float32,
    param_dtype: DTypeLike | None = None,
    labels: Labels | None = None,
    head: HeadName | None = None,
    *,
    rngs: nnx.Rngs | None = None,
    mesh: Mesh | None = None,
) -> Encoder | Decoder:
    """Reads a checkpoint of any family, with the head that it has.

    Args:
        source: A hub id or a folder. If it holds a LoRA adapter of PEFT, its base is read, and given that adapter.
        revision: A branch, tag or commit on the hub.
        dtype: The type to compute in, or its name.
        param_dtype: The type of the weights, by default `dtype`. Train float32 ones under a 16-bit `dtype`.
        labels: The names of classes, or their number. A new classifier then takes the place of the head. If an
            adapter has a head for as many, they only name its classes.
        head: "tokens" makes that a new tagger, and "answers" a new head for an answer's start and end. "masked" reads
            an encoder's stored head for masked tokens, which `logits` applies.
        rngs: For a new head, and for what it needs and the checkpoint lacks, such as a pooler. By default, seed 0.
        mesh: Shards a decoder's heads and inner size over the mesh's axis "model", and replicates its embeddings and
            output matrix. Such a module is for inference, and any adapter is merged into it.

    Returns:
        A module of the family's class, such as `Bert` or `Qwen3`.
    """
    checkpoint = Checkpoint.of(source, revision)
    kind, _ = find_family(checkpoint)
    return kind.from_pretrained(
        checkpoint, dtype=dtype, param_dtype=param_dtype, labels=labels, head=head, rngs=rngs, mesh=mesh
    )


def read_to_host(checkpoint: Checkpoint, dtype: DTypeLike, mesh: Mesh | None) -> Encoder | Decoder:
    """A module whose weights are NumPy arrays. It is checked against `mesh`, but not sharded."""
    kind, _ = find_family(checkpoint)
    return kind._read(checkpoint, dtype, mesh=mesh, on_host=True)
