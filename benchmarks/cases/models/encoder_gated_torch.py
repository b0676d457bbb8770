"""ModernBERT's and Qwen3's layers in PyTorch: packed, with all the work between two attention calls compiled as one."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.cases.models.encoder_shapes import CONFIGS, Config, cases
from benchmarks.harness import Row, Timer, Workload
from benchmarks.harness.torch_side import call_timer, compiled, flash, offsets, rand

Rotation = tuple[Tensor, Tensor]  # each token's cosines and sines, [T, 1, head size / 2]
Heads = tuple[Tensor, Tensor, Tensor]


def rows() -> Iterator[Row]:
    for case in cases():
        if case.model in BLOCKS and not case.float8:
            yield Row(f"{case.name}/packed-flash-compiled-graph", _packed, CONFIGS[case.model], case.workload)


class Weights(NamedTuple):
    """Of one layer. The gates are the first half of `up`."""

    attention_gain: Tensor | None
    qkv: Tensor
    head_gains: tuple[Tensor, Tensor] | None
    out: Tensor
    mlp_gain: Tensor
    up: Tensor
    down: Tensor


@dataclasses.dataclass(frozen=True, kw_only=True)
class Block:
    """What the two families differ in. `bases` and `windows` have an entry for each layer."""

    heads: int
    kv_heads: int
    head_size: int
    norm: Callable[..., Tensor]
    epsilon: float
    activation: Callable[[Tensor], Tensor]
    causal: bool
    norms_heads: bool
    has_normed_input: bool
    bases: list[float]
    windows: list[int | None]

    def normed(self, x: Tensor, gain: Tensor | None) -> Tensor:
        return x if gain is None else self.norm(x, x.shape[-1:], gain, eps=self.epsilon)

    def before_attention(self, x: Tensor, weights: Weights, rotation: Rotation) -> Heads:
        qkv = F.linear(self.normed(x, weights.attention_gain), weights.qkv).view(len(x), -1, self.head_size)
        q, k, v = qkv.split([self.heads, self.kv_heads, self.kv_heads], 1)
        query_gain, key_gain = weights.head_gains or (None, None)
        return _rotate(self.normed(q, query_gain), *rotation), _rotate(self.normed(k, key_gain), *rotation), v

    def after_attention(self, x: Tensor, context: Tensor, weights: Weights) -> Tensor:
        x = x + F.linear(context.flatten(1), weights.out)
        gate, value = F.linear(self.normed(x, weights.mlp_gain), weights.up).chunk(2, -1)
        return x + F.linear(self.activation(gate) * value, weights.down)

    def between(
        self, x: Tensor, context: Tensor, weights: Weights, following: Weights, rotation: Rotation
    ) -> tuple[Tensor, Heads]:
        x = self.after_attention(x, context, weights)
        return x, self.before_attention(x, following, rotation)


def _modernbert(config: Config) -> Block:
    heads = config["num_attention_heads"]
    is_local = [layer % config["global_attn_every_n_layers"] != 0 for layer in range(config["num_hidden_layers"])]
    return Block(
        heads=heads,
        kv_heads=heads,
        head_size=config["hidden_size"] // heads,
        norm=F.layer_norm,
        epsilon=config["norm_eps"],
        activation=F.gelu,
        causal=False,
        norms_heads=False,
        has_normed_input=True,
        bases=[config["local_rope_theta" if local else "global_rope_theta"] for local in is_local],
        windows=[config["local_attention"] // 2 if local else None for local in is_local],
    )


def _qwen3(config: Config) -> Block:
    return Block(
        heads=config["num_attention_heads"],
        kv_heads=config["num_key_value_heads"],
        head_size=config["head_dim"],
        norm=F.rms_norm,
        epsilon=config["rms_norm_eps"],
        activation=F.silu,
        causal=True,
        norms_heads=True,
        has_normed_input=False,
        bases=[config["rope_theta"]] * config["num_hidden_layers"],
        windows=[None] * config["num_hidden_layers"],
    )


BLOCKS = {"modernbert": _modernbert, "qwen3": _qwen3}


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


def _rotation(base: float, head_size: int, lengths: Sequence[int], like: Tensor) -> Rotation:
    positions = torch.cat([torch.arange(length) for length in lengths])
    angles = positions[:, None, None] * base ** (-torch.arange(0, head_size, 2) / head_size)
    return angles.cos().to(like), angles.sin().to(like)


def random_layers(config: Config) -> list[Weights]:
    block, hidden, inner = BLOCKS[config["model_type"]](config), config["hidden_size"], config["intermediate_size"]
    gain = lambda size: 1 + rand(size, scale=0.1)
    return [
        Weights(
            attention_gain=None if layer == 0 and block.has_normed_input else gain(hidden),
            qkv=rand((block.heads + 2 * block.kv_heads) * block.head_size, hidden, scale=0.03),
            head_gains=(gain(block.head_size), gain(block.head_size)) if block.norms_heads else None,
            out=rand(hidden, block.heads * block.head_size, scale=0.03),
            mlp_gain=gain(hidden),
            up=rand(2 * inner, hidden, scale=0.03),
            down=rand(hidden, inner, scale=0.03),
        )
        for layer in range(config["num_hidden_layers"])
    ]


def packed_layers(config: Config, layers: list[Weights], first: Tensor, lengths: list[int]) -> Callable[[], Tensor]:
    """The work to time, on `first[T, E]`. RoPE's tables are made beforehand, which ours are not."""
    block, cu, longest = BLOCKS[config["model_type"]](config), offsets(lengths), max(lengths)
    rotations = {base: _rotation(base, block.head_size, lengths, first) for base in set(block.bases)}
    before, between, after = map(compiled, (block.before_attention, block.between, block.after_attention))

    def attend(heads: Heads, layer: int) -> Tensor:
        return flash(*heads, cu, cu, longest, longest, causal=block.causal, window=block.windows[layer])

    def run() -> Tensor:
        x, context = first, attend(before(first, layers[0], rotations[block.bases[0]]), 0)
        for layer in range(1, len(layers)):
            x, heads = between(x, context, layers[layer - 1], layers[layer], rotations[block.bases[layer]])
            context = attend(heads, layer)
        return after(x, context, layers[-1])

    return run


@torch.inference_mode()  # or the first layer, whose input alone is an ordinary tensor, is compiled apart
def _packed(config: Config, workload: Workload) -> Timer:
    x = rand(sum(workload.lengths), config["hidden_size"])
    return call_timer(packed_layers(config, random_layers(config), x, workload.lengths))
