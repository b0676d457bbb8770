"""The factory: one declaration gives a primitive with its checks, lowerings and transformation rules."""

import copy
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, xla

from jax_ops._core import derivatives, lowering, mapping, sharding, values
from jax_ops._core.arguments import as_operand, as_static
from jax_ops._core.call import Call, Implementation
from jax_ops._core.signature import Problem, Signature
from jax_ops._core.values import Fault


class Chainable(NamedTuple):
    """Declares that every CUDA kernel of an op waits for its predecessor; see `AwaitPredecessor` in launch.cuh.

    Attributes:
        awaited: The operands that the kernels read only after the wait. No other may come from within a run.
        overwrites: An operand over which the first result may be written, though the handler needs no such alias.
    """

    awaited: Sequence[str]
    overwrites: str | None = None


class Op:
    """An operation with a handler of the same name in `ffi/`. Call it with operands, and attributes by keyword.

    Args:
        signature: Operands and results with named axes; see `signature.py`.
        reference: The op in plain jnp, called like the op itself.
        independent: Axes whose slices do not affect each other. `vmap` folds into them, and they stay
            sharded. Axes that must be cut together share an entry: `["B", "H G"]`.
        aliases: The operands that results are written into, as `{operand name: result position}`.
        check: Raises for shapes and attributes that the signature alone cannot rule out.
        faults: Yields the wrong values to look for; called like the reference.
        workspace: The bytes of scratch memory that the handler needs on a platform.
        unsupported: Why there is no kernel for a problem on a platform, or None if there is one.
        prefer_reference: Whether `implementation=None` takes the reference, because it measures faster.
        unfused: The same steps as separate ops, called like the op. `implementation=None` takes them in place of
            the reference, and they give the derivative unless `define_vjp` does.
        prepare: Makes further operands for the handler, from the platform, the operands and the attributes. XLA
            computes equal ones once, however many calls need them.
        chainable: Lets `chain` merge the op's kernels with their neighbours.
        label: The public op to name in errors, where that is not `name`.
    """

    def __init__(
        self,
        name: str,
        signature: str,
        reference: Callable[..., Any],
        *,
        independent: Sequence[str] = (),
        aliases: Mapping[str, int] | None = None,
        check: Callable[[Problem], None] = lambda problem: None,
        faults: Callable[..., Iterable[Fault]] = lambda *operands, **attrs: (),
        workspace: Callable[[Problem, str], int] | None = None,
        unsupported: Callable[[Problem, str], str | None] = lambda problem, platform: None,
        prefer_reference: Callable[[Problem, str], bool] = lambda problem, platform: False,
        unfused: Callable[..., Any] | None = None,
        prepare: Callable[..., Sequence[jax.Array | None]] = lambda platform, *operands, **attrs: (),
        chainable: Chainable | None = None,
        label: str | None = None,
    ) -> None:
        self.name, self.label, self.reference = name, label or name, reference
        self.signature = Signature(self.label, signature)
        self.independent = [entry.split() for entry in independent]
        self.aliases, self.check, self.faults, self.workspace = aliases or {}, check, faults, workspace
        self.unsupported, self.prefer_reference = unsupported, prefer_reference
        self.unfused, self.prepare, self.chainable = unfused, prepare, chainable
        self.vjp: derivatives.Vjp | None = None

        # Dividing a call over Auto axes takes the devices, but JAX will not lower a primitive that asks for them on an
        # abstract mesh, as `jax.export` does. So a mesh without Auto axes gets a primitive that does not ask.
        self.primitive = _primitive(name, needs_devices=True)
        self.primitive_without_devices = _primitive(name, needs_devices=False)

    def define_vjp(self, backward: Callable[..., Sequence[Any]], forward: Callable[..., Any] | None = None) -> None:
        """Gives reverse mode a kernel of its own. Forward mode keeps using the reference.

        `forward(*operands, implementation, **attrs)` returns `(results, saved arrays)`; by default it is the op
        and saves nothing. `backward(*operands, *saved, *cotangents, implementation, **attrs)` returns a
        gradient for each operand, or None where it is not a float array. Gradients that nobody asked for are
        dead code, so give a costly one an op of its own.
        """
        self.vjp = derivatives.Vjp(forward, backward)

    @functools.cache  # noqa: B019 (ops live as long as the process)
    def labelled(self, label: str) -> "Op":
        """The same primitive, with errors that name the public op `label`."""
        op = copy.copy(self)
        op.label, op.signature = label, copy.copy(self.signature)
        op.signature.op_name = label
        return op

    def __call__(self, *operands: Any, implementation: Implementation = None, **attrs: Any) -> Any:
        if implementation not in (None, "kernel", "reference"):
            raise ValueError(
                f'{self.label}: implementation must be None, "kernel" or "reference", got {implementation!r}'
            )
        terms = self.signature.operands
        arrays, tree = jax.tree.flatten(
            tuple(as_operand(self.label, *pair) for pair in zip(terms, operands, strict=True))
        )
        attrs = {name: as_static(self.label, name, value) for name, value in attrs.items()}
        results, faults = _jitted(Call(self, implementation, tuple(attrs.items()), tree), *attrs.values())(*arrays)
        for fault in faults:  # outside the jit, where an eager call has them concrete
            values.report(self.label, fault)
        return results


def _primitive(name: str, *, needs_devices: bool) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(sharding.result_types)
    batching.primitive_batchers[primitive] = mapping.batch
    ad.primitive_jvps[primitive] = derivatives.jvp
    lowering.register(primitive, needs_devices=needs_devices)
    return primitive


@functools.lru_cache(maxsize=4096, typed=True)
def _jitted(call: Call, *attrs: Any) -> Callable[..., Any]:
    """The attributes come again only to give the cache their types: a size of 2.0 is not one of 2."""
    op, is_reference = call.op, call.implementation == "reference"

    def apply(*arrays: jax.Array) -> tuple[Any, list[Fault]]:
        problem = call.problem(arrays)
        op.check(problem)
        flat = iter(sharding.apply(call.reference if is_reference else call.bind, call, problem, arrays))
        results = [
            [next(flat) for _ in range(problem[term.count])] if term.count else next(flat)
            for term in op.signature.results
        ]
        faults = list(op.faults(*call.operands(arrays), **call.attrs))
        return (results[0] if len(results) == 1 else tuple(results)), faults

    apply.__name__ = f"ref_{op.name}" if is_reference else op.name
    return jax.jit(apply)


def twin(op: Callable[..., Any]) -> Callable[..., Any]:
    """The `ref_` form of a public op: the same arguments, always computed in plain jnp."""

    def reference(*args: Any, **kwargs: Any) -> Any:
        return op(*args, **kwargs, implementation="reference")

    signature = inspect.signature(op)
    parameters = [parameter for name, parameter in signature.parameters.items() if name != "implementation"]
    reference.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    reference.__name__ = reference.__qualname__ = f"ref_{op.__name__}"
    reference.__module__ = op.__module__
    reference.__doc__ = f"`{op.__name__}` in plain jnp."
    return reference
