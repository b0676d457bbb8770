"""BERT's layers in PyTorch with float8 products and fixed scales, which are the cheapest kind."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

from benchmarks.cases.models.encoder_shapes import BERTS, cases
from benchmarks.cases.models.encoder_torch import Pairs, layer_weights
from benchmarks.harness import Encoder, Row, Timer, Workload
from benchmarks.harness.torch_side import DEVICE, call_timer, compiled, flash, offsets, rand

E4M3 = torch.float8_e4m3fn


def rows() -> Iterator[Row]:
    for case in cases():
        if case.model in BERTS and case.float8:
            yield Row(f"{case.name}/packed-flash-compiled-graph", _packed, BERTS[case.model], case.workload)
            yield Row(f"{case.name}/gemms-only", _gemms_only, BERTS[case.model], case.workload)


def _layer_weights(hidden: int) -> tuple[Pairs, Pairs]:
    linears, norms = layer_weights(hidden)
    return [(weight.to(E4M3), bias) for weight, bias in linears], norms


def _linear(x: torch.Tensor, scale: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return torch._scaled_mm(x.to(E4M3), weight.T, scale, scale, bias, out_dtype=torch.bfloat16, use_fast_accum=True)


def _after_attention(
    x: torch.Tensor, context: torch.Tensor, scale: torch.Tensor, linears: Pairs, norms: Pairs
) -> tuple[torch.Tensor, torch.Tensor]:
    """The norm also writes the next layer's float8 input, so that no pass only converts it."""
    x = F.layer_norm(x + _linear(context, scale, *linears[1]), x.shape[-1:], *norms[0])
    wide = F.gelu(_linear(x, scale, *linears[2]))
    x = F.layer_norm(x + _linear(wide, scale, *linears[3]), x.shape[-1:], *norms[1])
    return x, x.to(E4M3)


@torch.inference_mode()  # or the first layer, whose input alone is an ordinary tensor, is compiled apart
def _packed(encoder: Encoder, workload: Workload) -> Timer:
    layers, tail = [_layer_weights(encoder.hidden) for _ in range(encoder.depth)], compiled(_after_attention)
    first, scale = rand(sum(workload.lengths), encoder.hidden), torch.ones((), device=DEVICE)
    cu, longest = offsets(workload.lengths), max(workload.lengths)

    def run() -> torch.Tensor:
        x = narrow = first
        for linears, norms in layers:
            q, k, v = _linear(narrow, scale, *linears[0]).view(len(x), 3, encoder.heads, -1).unbind(1)
            x, narrow = tail(x, flash(q, k, v, cu, cu, longest, longest).reshape(x.shape), scale, linears, norms)
        return x

    return call_timer(run)


def _gemms_only(encoder: Encoder, workload: Workload) -> Timer:
    layers, scale = [_layer_weights(encoder.hidden)[0] for _ in range(encoder.depth)], torch.ones((), device=DEVICE)
    x, wide = (rand(sum(workload.lengths), width).to(E4M3) for width in (encoder.hidden, 4 * encoder.hidden))

    def products() -> None:
        for linears in layers:
            for inputs, (weight, _) in zip((x, x, x, wide), linears, strict=True):
                _linear(inputs, scale, weight, None)

    return call_timer(products)
