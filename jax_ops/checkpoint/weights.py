"""The tensors of a checkpoint's open files."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import safetensors
from jax.typing import DTypeLike

Array = npt.NDArray[np.generic]

_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


class _Place(NamedTuple):
    file: safetensors.safe_open
    name: str


class Weights:
    """Stored arrays, read one at a time. `finish` makes sure that none was overlooked.

    Args:
        prefixes: The arrays go by their names without whichever of these they have.
        error: Makes the exception for a message.
    """

    def __init__(
        self, files: Iterable[safetensors.safe_open], prefixes: Sequence[str], error: Callable[[str], Exception]
    ) -> None:
        self._error = error
        self._places: dict[str, _Place] = {}
        self._taken: set[str] = set()
        for file in files:
            for stored in file.keys():  # noqa: SIM118 (not a dict)
                name = stored.removeprefix(next(filter(stored.startswith, prefixes), ""))
                name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
                if name in self._places:
                    raise error(f"holds the weight {name} twice")
                self._places[name] = _Place(file, stored)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def has_module(self, name: str) -> bool:
        return f"{name}.weight" in self or f"{name}.bias" in self

    def rename(self, stored: str, name: str) -> None:
        """From now on `name` reads what `stored` did, if there is such an array."""
        if stored in self:
            self._places[name] = self._places.pop(stored)

    def pass_over(self, names: Iterable[str]) -> None:
        self._taken.update(names)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self:
            raise self._error(f"the weight {name} is missing")
        file, stored = self._places[name]
        return tuple(file.get_slice(stored).get_shape())

    def take(self, name: str, shape: Sequence[int], dtype: DTypeLike) -> Array:
        if (found := self.shape(name)) != tuple(shape):
            raise self._error(f"the weight {name} has shape {found}, but config.json implies {tuple(shape)}")
        file, stored = self._places[name]
        if (kind := file.get_slice(stored).get_dtype()) not in _FLOAT_TYPES:
            raise self._error(f"the weight {name} has the type {kind}; only {', '.join(_FLOAT_TYPES)} are supported")
        self._taken.add(name)
        return np.asarray(file.get_tensor(stored), dtype)

    def finish(self, ignore: str) -> None:
        """Raises for a weight that was not taken, unless the regular expression `ignore` matches its whole name."""
        left = sorted(name for name in self._places.keys() - self._taken if not re.fullmatch(ignore, name))
        if not left:
            return
        others = f" (nor are {len(left) - 1} more)" if len(left) > 1 else ""
        layers = {int(number) for name in self._taken for number in re.findall(r"\.(\d+)\.", name)}
        modules = {re.sub(r"\.\d+\.", ".N.", name).rpartition(".")[0] for name in self._taken}
        known = f"{', '.join(sorted(modules))}, for N below {len(layers)}"
        raise self._error(f"the weight {left[0]} is not part of this model{others}, which reads {known}")
