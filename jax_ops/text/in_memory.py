"""What `load` needs of a module that is in memory: its checkpoint's other files, and weights of its own."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops.checkpoint.files import CONFIG
from jax_ops.checkpoint.reading import Checkpoint
from jax_ops.models.lora import merge_adapters
from jax_ops.models.quantizing import cast_weights
from jax_ops.models.transformer import Transformer
from jax_ops.text.tokenize.classes import Json


@contextlib.contextmanager
def checkpoint_of(module: Transformer, name: str, config: Json) -> Iterator[Checkpoint]:
    """All that the module was read with, but for the weights of the model itself."""
    with tempfile.TemporaryDirectory() as folder:
        for file, content in [*module.config.companions.files, (CONFIG, json.dumps(config).encode())]:
            Path(folder, file).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, file).write_bytes(content)
        checkpoint = Checkpoint(folder)
        checkpoint.name = name
        yield checkpoint


def copy_for_inference(module: Transformer, dtype: np.dtype, device: jax.Device) -> Transformer:
    """With its adapters merged. It shares no buffer with `module`, whose next training step may donate them."""

    def place(weight: jax.Array | np.ndarray) -> jax.Array:
        if isinstance(weight, jax.Array):  # `device_put` alone would leave an explicit mesh in its type
            weight = weight.addressable_data(0) if weight.is_fully_replicated else np.asarray(weight)
        placed: jax.Array = jax.device_put(weight, device)
        return placed

    merged = merge_adapters(jax.tree.map(place, module))
    outline = jax.eval_shape(lambda model: cast_weights(model, dtype), merged)  # so that the cast is the only copy
    twin: Transformer = jax.tree.map(lambda weight, like: jnp.array(weight, like.dtype, copy=True), merged, outline)
    twin.dtype = dtype
    return twin
