"""The modules of sentence-transformers that follow the pooling. Each is a pytree that maps float32 `[B, E]`."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import safetensors

from jax_ops.checkpoint.files import CONFIG, PICKLED_WEIGHTS, WEIGHTS
from jax_ops.checkpoint.hub import first_line
from jax_ops.checkpoint.reading import Checkpoint
from jax_ops.checkpoint.weights import Array, Weights

# By their classes in torch.nn, whose default arguments are all that a checkpoint can have.
_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "Identity": lambda x: x,
    "Tanh": jnp.tanh,
    "ReLU": jax.nn.relu,
    "GELU": functools.partial(jax.nn.gelu, approximate=False),
    "SiLU": jax.nn.silu,
    "Sigmoid": jax.nn.sigmoid,
    "LeakyReLU": jax.nn.leaky_relu,
    "ELU": jax.nn.elu,
}


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Normalize:
    def __call__(self, x: jax.Array) -> jax.Array:
        return x / jnp.maximum(jnp.linalg.norm(x, axis=1, keepdims=True), 1e-12)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dense:
    """`activation(x @ weight.T + bias)`, to which a residual adds `x`, through `shortcut` if the size changes."""

    weight: Array
    bias: Array | None
    shortcut: Array | None
    activation: str = dataclasses.field(metadata={"static": True})
    has_residual: bool = dataclasses.field(metadata={"static": True})

    def __call__(self, x: jax.Array) -> jax.Array:
        sums = jnp.inner(x, self.weight, precision="highest")
        y = _ACTIVATIONS[self.activation](sums if self.bias is None else sums + self.bias)
        if not self.has_residual:
            return y
        return y + (x if self.shortcut is None else jnp.inner(x, self.shortcut, precision="highest"))


Step = Dense | Normalize


def read_dense(checkpoint: Checkpoint, folder: str, inputs: int) -> Dense:
    """The module in `folder`, which gets vectors of `inputs` elements."""
    name = f"{folder}/{CONFIG}"
    if not (settings := checkpoint.json(name)):
        raise checkpoint.error(f"has no {name}, which modules.json asks for")
    for option in "module_input_name", "module_output_name":
        if settings.get(option) not in (None, "sentence_embedding"):
            raise checkpoint.error(f"{name}: the option {option} = {settings[option]!r:.60} is not supported")
    path = str(settings.get("activation_function", "torch.nn.Tanh"))
    activation = path.rpartition(".")[2]
    if not path.startswith("torch.") or activation not in _ACTIVATIONS:
        raise checkpoint.error(f"{name}: the activation {path} is not supported, only {', '.join(_ACTIVATIONS)}")
    if settings.get("in_features") != inputs:
        raise checkpoint.error(f"{name}: in_features is {settings.get('in_features')!r:.60}, but it gets {inputs}")

    weights, outputs = _open(checkpoint, f"{folder}/{WEIGHTS}"), settings.get("out_features")
    has_residual = bool(settings.get("use_residual"))
    has_shortcut = has_residual and inputs != outputs
    dense = Dense(
        weight=weights.take("linear.weight", (outputs, inputs), np.float32),
        bias=weights.take("linear.bias", (outputs,), np.float32) if settings.get("bias", True) else None,
        shortcut=weights.take("residual.weight", (outputs, inputs), np.float32) if has_shortcut else None,
        activation=activation,
        has_residual=has_residual,
    )
    weights.finish(ignore="")
    return dense


def _open(checkpoint: Checkpoint, name: str) -> Weights:
    if (path := checkpoint.file(name)) is None:
        raise checkpoint.error(f"has no {name}; pickled weights such as {PICKLED_WEIGHTS} are never loaded")
    try:
        file = safetensors.safe_open(path, framework="numpy")
    except (OSError, safetensors.SafetensorError) as error:
        raise checkpoint.error(f"cannot read {name}: {first_line(error)}") from error
    return Weights([file], (), lambda message: checkpoint.error(f"{name}: {message}"))
