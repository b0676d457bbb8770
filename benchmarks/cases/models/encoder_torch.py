"""BERT's layers in PyTorch: the best that we know how to write, what people run today, and the products alone."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.cases.models.encoder_shapes import BERTS, cases
from benchmarks.harness import TEXTS, Encoder, Row, Timer, Workload
from benchmarks.harness.torch_side import DEVICE, call_timer, compiled, flash, offsets, rand

Pairs = list[tuple[torch.Tensor, torch.Tensor]]


def rows() -> Iterator[Row]:
    for case in cases():
        if case.model in BERTS and not case.float8:
            sides = {"packed-flash-compiled-graph": _packed, "gemms-only": _gemms_only}
            if case.texts in TEXTS:
                sides |= {"transformers-padded": _transformers, "nested-fast-path": _nested}
            for who, prepare in sides.items():
                yield Row(f"{case.name}/{who}", prepare, BERTS[case.model], case.workload)


def layer_weights(hidden: int) -> tuple[Pairs, Pairs]:
    shapes = [(3 * hidden, hidden), (hidden, hidden), (4 * hidden, hidden), (hidden, 4 * hidden)]
    linears = [(rand(n, k, scale=0.03), rand(n, scale=0.03)) for n, k in shapes]
    return linears, [(1 + rand(hidden, scale=0.1), rand(hidden, scale=0.1)) for _ in range(2)]


def after_attention(x: torch.Tensor, context: torch.Tensor, linears: Pairs, norms: Pairs) -> torch.Tensor:
    x = F.layer_norm(x + F.linear(context, *linears[1]), x.shape[-1:], *norms[0])
    wide = F.gelu(F.linear(x, *linears[2]))
    return F.layer_norm(x + F.linear(wide, *linears[3]), x.shape[-1:], *norms[1])


def packed_encoder(
    x: torch.Tensor, layers: list[tuple[Pairs, Pairs]], heads: int, cu: Any, max_len: int, tail: Callable[..., Any]
) -> torch.Tensor:
    for linears, norms in layers:
        q, k, v = F.linear(x, *linears[0]).view(len(x), 3, heads, -1).unbind(1)
        x = tail(x, flash(q, k, v, cu, cu, max_len, max_len).reshape(x.shape), linears, norms)
    return x


@torch.inference_mode()  # or the first layer, whose input alone is an ordinary tensor, is compiled apart
def _packed(encoder: Encoder, workload: Workload) -> Timer:
    layers, tail = [layer_weights(encoder.hidden) for _ in range(encoder.depth)], compiled(after_attention)
    x, cu, longest = rand(sum(workload.lengths), encoder.hidden), offsets(workload.lengths), max(workload.lengths)
    return call_timer(lambda: packed_encoder(x, layers, encoder.heads, cu, longest, tail))


def _gemms_only(encoder: Encoder, workload: Workload) -> Timer:
    layers = [layer_weights(encoder.hidden)[0] for _ in range(encoder.depth)]
    x, wide = (rand(sum(workload.lengths), width) for width in (encoder.hidden, 4 * encoder.hidden))

    def products() -> None:
        for linears in layers:
            for inputs, (weight, _) in zip((x, x, x, wide), linears, strict=True):
                F.linear(inputs, weight)

    return call_timer(products)


def _real_tokens(workload: Workload) -> torch.Tensor:
    return torch.arange(workload.max_len, device=DEVICE) < offsets(workload.lengths).diff()[:, None]


def _transformers(encoder: Encoder, workload: Workload) -> Timer:
    from transformers import BertConfig, BertModel

    depth, hidden, heads = encoder
    config = BertConfig(
        hidden_size=hidden, num_hidden_layers=depth, num_attention_heads=heads, intermediate_size=4 * hidden
    )
    with torch.device(DEVICE):
        model, mask = BertModel(config, add_pooling_layer=False).bfloat16().eval(), _real_tokens(workload)
        ids = torch.randint(30000, mask.shape)
    return call_timer(lambda: model(ids, attention_mask=mask), graph=False)


def _nested(encoder: Encoder, workload: Workload) -> Timer:
    depth, hidden, heads = encoder
    block = torch.nn.TransformerEncoderLayer(hidden, heads, 4 * hidden, activation="gelu", batch_first=True)
    model, mask = torch.nn.TransformerEncoder(block.to(DEVICE), depth).bfloat16().eval(), _real_tokens(workload)
    padded = rand(*mask.shape, hidden)
    return call_timer(lambda: model(padded, src_key_padding_mask=~mask), graph=False)
