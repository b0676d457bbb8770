"""Chooses between handler and reference once the platform is known, and emits the custom call."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import Mesh

from jax_ops._core import extension, gpus, mapping, sharding
from jax_ops._core.call import Call
from jax_ops._core.signature import Problem


def register(primitive: Primitive, *, needs_devices: bool) -> None:
    for platform in ("cpu", "cuda", None):
        mlir.register_lowering(primitive, functools.partial(_lower, platform or "this platform"), platform=platform)
    # custom_partitioning inside a lowering needs the devices; JAX's cuDNN attention asks for them this way too.
    if needs_devices:
        prim_requires_devices_during_lowering.add(primitive)


def _lower(platform: str, ctx: mlir.LoweringRuleContext, *operands: mlir.ir.Value, call: Call) -> Any:
    problem = dataclasses.replace(call.problem(ctx.avals_in), gpu=target_gpu(ctx, platform))
    function: Callable[..., list[jax.Array]] = call.unfused if call.op.unfused else call.reference
    if call.loops or takes_kernel(call, problem, platform):
        function = (
            functools.partial(mapping.loop, call) if call.loops else functools.partial(_custom_call, call, platform)
        )
        if call.independent and sharding.has_auto_axes(ctx.module_context.axis_context):
            if ctx.module_context.lowering_parameters.for_export:
                raise NotImplementedError(
                    f"{call.op.label}: jax.export cannot serialise a kernel that is sharded over Auto mesh axes;"
                    " make the axes Explicit, or call it inside shard_map"
                )
            function = sharding.partitioned(function, call, problem)
    return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)


def target_gpu(ctx: mlir.LoweringRuleContext, platform: str) -> gpus.Gpu | None:
    return gpus.common(_devices(ctx)) if platform == "cuda" else None


def _devices(ctx: mlir.LoweringRuleContext) -> Iterable[jax.Device]:
    """Those that the program is lowered for, if JAX tells."""
    context = ctx.module_context.axis_context
    if isinstance(mesh := getattr(context, "mesh", None), Mesh):  # inside a shard_map
        return mesh.devices.flat
    return getattr(context, "device_assignment", None) or ()


def takes_kernel(call: Call, problem: Problem, platform: str) -> bool:
    obstacle = _obstacle(call, problem, platform)
    if call.implementation == "kernel":
        if obstacle:
            raise NotImplementedError(f"{call.op.label}: no kernel, because {obstacle}")
        return True
    if problem.gpu and problem.gpu.obstacle:
        _warn_of_references(problem.gpu.obstacle)
    return not obstacle and not call.op.prefer_reference(problem, platform)


def _obstacle(call: Call, problem: Problem, platform: str) -> str | None:
    if problem.gpu and problem.gpu.obstacle:
        return problem.gpu.obstacle
    if (call.op.name, platform) not in extension.HANDLERS:
        return f"this build has no handler for {platform}"
    if narrow := [slot for slot in problem.operands if jax.dtypes.itemsize_bits(slot.dtype) < 8 and slot.dtype != bool]:
        return f"{narrow[0].dtype} is narrower than a byte"
    return call.op.unsupported(problem, platform)


@functools.cache
def _warn_of_references(obstacle: str) -> None:
    warnings.warn(f"this GPU runs the slower jnp references, because {obstacle}", stacklevel=1)


def _custom_call(call: Call, platform: str, *arrays: jax.Array) -> list[jax.Array]:
    op, problem = call.op, call.problem(arrays)
    results = [jax.ShapeDtypeStruct(slot.shape, slot.dtype) for slot in problem.results]
    if not any(math.prod(result.shape) for result in results):
        return [jnp.zeros(result.shape, result.dtype) for result in results]

    workspace = op.workspace(problem, platform) if op.workspace else None
    operands = [*call.operands(arrays), *op.prepare(platform, *call.operands(arrays), **call.attrs)]
    return call_handler(op.name, results, operands, call.attrs, aliased_results(call, problem), workspace)


def aliased_results(call: Call, problem: Problem) -> dict[int, int]:
    """`Op.aliases` by position, as `{operand: result}`."""
    op = call.op
    positions = {(slot.term, slot.member): position for position, slot in enumerate(problem.results)}
    return {
        position: positions[op.signature.results[op.aliases[slot.term.name]], slot.member]
        for position, slot in enumerate(problem.operands)
        if slot.term.name in op.aliases
    }


def without_none(attrs: Mapping[str, object]) -> dict[str, object]:
    """XLA has no attribute for None."""
    return {name: value for name, value in attrs.items() if value is not None}


def call_handler(
    name: str,
    results: Sequence[jax.ShapeDtypeStruct | ShapedArray],
    operands: Sequence[jax.Array | Sequence[jax.Array | None] | None],
    attrs: Mapping[str, object],
    aliases: dict[int, int] | None = None,
    workspace_bytes: int | None = None,
) -> list[jax.Array]:
    """The custom call in the form that `Decode` in ffi/common/handler.cc reads."""
    slots = jax.tree.leaves(operands, is_leaf=lambda x: x is None)
    workspace = [] if workspace_bytes is None else [jax.ShapeDtypeStruct((max(1, workspace_bytes),), jnp.uint8)]
    sources = {result: operand for operand, result in (aliases or {}).items()}
    handler = jax.ffi.ffi_call(extension.target(name), [*results, *workspace], input_output_aliases=aliases)
    arrays = handler(
        *jax.tree.leaves(operands),
        given="".join("0" if x is None else "1" for x in slots),
        has_workspace=bool(workspace),
        aliased_operands=np.array([sources.get(i, -1) for i in range(len(results))], np.int32),
        **without_none(attrs),
    )
    return list(arrays[: len(results)])
