"""A decoder's layer in terms of the ops, and all the layers of a decoding step as one call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jax_ops._core import Implementation, Op, Problem
from jax_ops.ops.attention import decode
from jax_ops.ops.linear.reference import sums_per_output
from jax_ops.ops.linear.step import general_linear_is_faster, step_linear, step_linear_obstacle
from jax_ops.ops.norm import NormKind

Cache = tuple[jax.Array, jax.Array]  # one layer's keys and values
# From a layer's fused projection [T, H + 2G, D] and its cache, to the context [T, H, D] and the new cache.
Attend = Callable[[jax.Array, Any], tuple[jax.Array, Any]]
Pair = tuple[jax.Array, jax.Array | None]  # a weight and its bias


class LayerWeights(NamedTuple):
    attention_norm: Pair
    qkv: Pair
    attention_out: Pair
    mlp_norm: Pair
    up: Pair
    down: Pair


def run_layers(
    x: jax.Array,
    layers: Sequence[LayerWeights],
    attend: Attend,
    caches: Sequence[Any],
    *,
    head_size: int,
    norm: NormKind,
    epsilon: float,
    activation: str,
    implementation: Implementation,
) -> tuple[jax.Array, list[Any]]:
    """Pre-norm layers on `x[T, E]`. For a few rows, each is four `step_linear`s and a `step_attention`."""
    project, new_caches = functools.partial(step_linear, epsilon=epsilon, implementation=implementation), []
    after = lambda pair: {"norm": norm, "norm_weight": pair[0], "norm_bias": pair[1]}
    for weights, cache in zip(layers, caches, strict=True):
        qkv = project(x, *weights.qkv, **after(weights.attention_norm))
        context, cache = attend(qkv.reshape(len(x), qkv.shape[1] // head_size, head_size), cache)
        x = project(jax.lax.collapse(context, 1), *weights.attention_out, residual=x)
        x = project(
            project(x, *weights.up, **after(weights.mlp_norm), activation=activation), *weights.down, residual=x
        )
        new_caches.append(cache)
    return x, new_caches


def _step(
    implementation: Implementation, x: Any, lengths: Any, slopes: Any, rotation: Any, *lists: Any, **attrs: Any
) -> tuple[jax.Array, list[jax.Array], list[jax.Array]]:
    def attend(qkv: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
        context, keys, values = decode.step_attention(
            qkv, *cache, lengths, alibi_slopes=slopes, rotation=rotation, implementation=implementation
        )
        return context, (keys, values)

    layers = [LayerWeights(*zip(flat[::2], flat[1::2], strict=True)) for flat in zip(*lists[2:], strict=True)]
    how = {name: attrs[name] for name in ("norm", "epsilon", "activation")}
    caches = list(zip(*lists[:2], strict=True))
    x, caches = run_layers(x, layers, attend, caches, head_size=attrs["D"], implementation=implementation, **how)
    return x, [keys for keys, _ in caches], [values for _, values in caches]


def _matrices(problem: Problem) -> list[tuple[int, ...]]:
    return [slot.shape for slot in problem.operands if slot.member == 0 and len(slot.shape) == 2]


def _unsupported(problem: Problem, platform: str) -> str | None:
    obstacles = [step_linear_obstacle(platform, problem["Float"], inner) for _, inner in _matrices(problem)]
    return next(filter(None, [*obstacles, decode.head_size_obstacle(problem, platform)]), None)


def _separate_calls_are_faster(problem: Problem, platform: str) -> bool:
    return platform != "cuda" or any(general_linear_is_faster(problem["B"], *shape) for shape in _matrices(problem))


def _workspace(problem: Problem, platform: str) -> int:
    """The projection, the context and the wide activation, each rounded up to 256 bytes; then attention's."""
    widths = ((problem["H"] + 2 * problem["G"]) * problem["D"], problem["H"] * problem["D"], problem["I"])
    rounded = (-(-problem["B"] * width * problem["Float"].itemsize // 256) * 256 for width in widths)
    return sum(rounded) + decode.split_records_bytes(problem, platform)


_STEP_LAYERS = Op(
    "step_layers",
    "x: Float[B E], lengths: Index[B], alibi_slopes: Weight[H]?, rotation: F32[B 2 D/2]?,"
    " k_caches: Float[B S G D]*L, v_caches: Float[B S G D]*L,"
    " attention_norm: Float[E]*L, attention_norm_bias: Float[E]?*L,"
    " qkv: Float[(H+2*G)*D E]*L, qkv_bias: Float[(H+2*G)*D]?*L,"
    " attention_out: Float[E H*D]*L, attention_out_bias: Float[E]?*L,"
    " mlp_norm: Float[E]*L, mlp_norm_bias: Float[E]?*L, up: Float[W E]*L, up_bias: Float[W]?*L,"
    " down: Float[E I]*L, down_bias: Float[E]?*L"
    " -> Float[B E], keys: Float[B S G D]*L, values: Float[B S G D]*L",
    functools.partial(_step, "reference"),
    independent=["B"],
    aliases={"k_caches": 1, "v_caches": 2},
    workspace=_workspace,
    unfused=functools.partial(_step, None),
    unsupported=_unsupported,
    prefer_reference=_separate_calls_are_faster,
)


def step_layers(
    x: jax.Array,
    layers: Sequence[LayerWeights],
    caches: Sequence[Cache],
    lengths: jax.Array,
    *,
    alibi_slopes: jax.Array | None,
    rotation: jax.Array | None,
    norm: NormKind,
    epsilon: float,
    activation: str,
    implementation: Implementation = None,
) -> tuple[jax.Array, list[Cache]]:
    """`run_layers` with `step_attention`, as one handler: only there can a kernel start before the last one ends."""
    (_, capacity, kv_heads, size), width = caches[0][0].shape, layers[0].down[0].shape[1]
    weights = zip(*([array for pair in layer for array in pair] for layer in layers), strict=True)
    x, keys, values = _STEP_LAYERS(
        *(x, lengths, alibi_slopes, rotation, *zip(*caches, strict=True), *weights),
        S=capacity,
        H=layers[0].attention_out[0].shape[1] // size,
        G=kv_heads,
        D=size,
        I=width,
        W=width * sums_per_output(activation),
        norm=norm,
        epsilon=float(epsilon),
        activation=activation,
        implementation=implementation,
    )
    return x, list(zip(keys, values, strict=True))
