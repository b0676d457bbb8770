"""What `jax.export` needs to know of our custom calls and our pytrees."""

import json
from typing import TypeVar

import jax

from jax_ops._core import extension

Node = TypeVar("Node")


def export_exemptions() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts our kernels.

    JAX exports only the custom calls that it keeps stable itself, unless it is told of others. The process that loads
    the program must import the same release of `jax_ops`.

    Returns:
        A `DisabledSafetyCheck.custom_call` for each of our handlers.
    """
    names = sorted({name for name, _ in extension.HANDLERS})
    return [jax.export.DisabledSafetyCheck.custom_call(extension.target(name)) for name in names]


def serializable(node: type[Node]) -> type[Node]:
    """Lets an exported function take and return this public pytree class, whose static part is a JSON scalar."""
    return jax.export.register_pytree_node_serialization(
        node,
        serialized_name=f"jax_ops.{node.__name__}",
        serialize_auxdata=lambda static: json.dumps(static).encode(),
        deserialize_auxdata=lambda stored: json.loads(bytes(stored)),
    )
