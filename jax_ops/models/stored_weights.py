"""Reads a module's weights for saving, and makes sure that the config to be saved describes them."""

from collections.abc import Iterable, Mapping

import numpy as np
from flax import nnx

WeightPath = tuple[object, ...]


def size(model: nnx.Module, path: WeightPath, axis: int) -> int:
    """The length of one axis of a weight."""
    shape = np.shape(_weight(model, path))
    if len(shape) <= axis:
        raise _refusal(path, f"has the shape {shape}")
    return shape[axis]


def described_weights(model: nnx.Module, outline: nnx.Module) -> dict[WeightPath, np.ndarray]:
    """The weights of `model`, which must be just those of `outline`, the module that its config would build.

    They are looked up by path, because a walk of the model meets a layer that is used twice only once.
    """
    shapes = {path: param.get_value().shape for path, param in _params(outline)}
    for path, _ in _params(model):
        if path not in shapes:
            raise _refusal(path, "has no place in a checkpoint of its family")
    arrays = {path: np.asarray(_weight(model, path)) for path in shapes}
    for path, array in arrays.items():
        if array.shape != shapes[path]:
            raise _refusal(path, f"has the shape {array.shape}, but the rest of the model implies {shapes[path]}")
    return arrays


def with_dtype(config: Mapping[str, object], arrays: Iterable[np.ndarray]) -> dict[str, object]:
    """transformers rounds every weight to the config's type, so weights of several types are named as float32."""
    names = {array.dtype.name for array in arrays}
    others = {key: value for key, value in config.items() if key != "torch_dtype"}  # the former name of dtype
    return others | {"dtype": names.pop() if len(names) == 1 else "float32"}


def _params(module: nnx.Module) -> list[tuple[WeightPath, nnx.Param]]:
    return [(tuple(path), node) for path, node in nnx.iter_graph(module) if isinstance(node, nnx.Param)]


def _weight(model: nnx.Module, path: WeightPath) -> np.ndarray:
    node = model
    for step in path:
        node = node[step] if isinstance(step, int) else getattr(node, str(step), None)  # type: ignore[index,assignment]
        if node is None:
            raise _refusal(path, "is missing")
    return node.get_value() if isinstance(node, nnx.Variable) else node  # type: ignore[return-value]


def _refusal(path: WeightPath, fault: str) -> ValueError:
    return ValueError(f"cannot save the model: the weight {'.'.join(map(str, path))} {fault}")
