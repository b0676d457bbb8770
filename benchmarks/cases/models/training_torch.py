"""The gradients of bert-base's layers in PyTorch: packed, with FlashAttention-2 and `torch.compile`."""

from collections.abc import Iterator

import torch

from benchmarks.cases.models.encoder_torch import after_attention, layer_weights, packed_encoder
from benchmarks.harness import ENCODERS, TEXTS, Encoder, Row, Timer, Workload
from benchmarks.harness.torch_side import call_timer, compiled, offsets, rand


def rows() -> Iterator[Row]:
    for name in ("queries", "mixed"):
        yield Row(f"train/bert-base/{name}/packed-flash-compiled", _packed, ENCODERS["bert-base"], TEXTS[name])


def _packed(encoder: Encoder, workload: Workload) -> Timer:
    layers, tail = [layer_weights(encoder.hidden) for _ in range(encoder.depth)], compiled(after_attention)
    weights = [w.requires_grad_() for linears, norms in layers for pair in linears + norms for w in pair]
    x, cu = rand(sum(workload.lengths), encoder.hidden).requires_grad_(), offsets(workload.lengths)

    def gradients() -> tuple[torch.Tensor, ...]:
        hidden = packed_encoder(x, layers, encoder.heads, cu, workload.max_len, tail)
        return torch.autograd.grad(hidden.float().square().mean(), [x, *weights])

    return call_timer(gradients, graph=False, inference=False)
