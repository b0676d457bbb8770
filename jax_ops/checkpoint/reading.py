"""Reads checkpoints in the layouts of transformers and PEFT, whatever the family."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_ops.checkpoint.adapter import StoredAdapter
from jax_ops.checkpoint.files import ADAPTER_CONFIG, CONFIG, INDEX, WEIGHTS, Companions
from jax_ops.checkpoint.folder import Folder
from jax_ops.checkpoint.folder import Source as Source
from jax_ops.checkpoint.hub import CheckpointError
from jax_ops.checkpoint.weights import Weights


def as_dtype(dtype: DTypeLike | None) -> np.dtype[np.generic]:
    """One of the three float types, from the type or its name."""
    try:
        if dtype is not None and (found := jnp.dtype(dtype)) in (jnp.float32, jnp.float16, jnp.bfloat16):
            return found
    except TypeError:
        pass
    raise ValueError(f"dtype must be float32, float16 or bfloat16, got {dtype!r}")


class Checkpoint:
    """A model's files, from a folder or a hub id.

    Attributes:
        adapter: None unless the source is an adapter of PEFT. The config and the weights are then those of its `base`,
            and so is any other file that the adapter does not replace.
    """

    def __init__(self, source: Source, revision: str | None = None) -> None:
        self.base = named = Folder(source, revision)
        self.name, self.folder = named.name, named.folder
        self.adapter: StoredAdapter | None = None
        if named.has(ADAPTER_CONFIG):
            if named.has(WEIGHTS) or named.has(INDEX):
                warnings.warn(f"{self.name}: holds a whole model, so the adapter beside it is not read", stacklevel=2)
            else:
                self.adapter = StoredAdapter(named)
                self.base = self.adapter.open_base()
        if not (self.base.folder / CONFIG).is_file():
            raise self.base.error(f"has no {CONFIG}")
        self.config = self.base.config
        self.model_type = self.config.get("model_type")
        if not isinstance(self.model_type, str):
            raise self.base.error(f"{CONFIG} has no model_type")
        if self.config.get("quantization_config"):
            raise self.base.error("quantization_config is not supported")

    @classmethod
    def of(cls, source: "Source | Checkpoint", revision: str | None = None) -> "Checkpoint":
        return source if isinstance(source, Checkpoint) else cls(source, revision)

    def error(self, message: str) -> CheckpointError:
        return CheckpointError(f"{self.name}: {message}")

    def file(self, name: str) -> Path | None:
        return self._holder(name).file(name)

    def json(self, name: str, kind: type = dict) -> Any:
        return self._holder(name).json(name, kind)

    def companions(self, task_settings: str) -> Companions:
        inherited = self.base.companions(task_settings)
        if self.adapter is None:
            return inherited
        own = self.adapter.folder.companions(task_settings)
        files = [(name, content) for name, content in inherited.files if not self.adapter.replaces(name)]
        lacking = {name for name in inherited.lacking if not self.adapter.replaces(name)}
        lacking.update(filter(self.adapter.replaces, own.lacking))
        return Companions(tuple(sorted([*files, *own.files])), tuple(sorted(lacking)))

    def weights(self, prefixes: Sequence[str] = ()) -> Weights:
        return self.base.weights(prefixes)

    def _holder(self, name: str) -> Folder:
        return self.adapter.folder if self.adapter and self.adapter.replaces(name) else self.base
