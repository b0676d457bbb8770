"""A whole step of a bert-base classifier in PyTorch: packed and compiled, with autocast and fused AdamW."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.harness import ENCODERS, Encoder, Row, Timer, Workload
from benchmarks.harness.sizes import BERT_VOCABULARY, SHORT_AND_LONG
from benchmarks.harness.torch_side import DEVICE, call_timer, compiled, flash, offsets

DROPOUT = 0.1


def rows() -> Iterator[Row]:
    for name, workload in SHORT_AND_LONG.items():
        yield Row(f"train/bert-base-step/{name}/packed-flash-compiled", _step, ENCODERS["bert-base"], workload)


class Layer(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(hidden, 3 * hidden), nn.Linear(hidden, hidden)
        self.up, self.down = nn.Linear(hidden, 4 * hidden), nn.Linear(4 * hidden, hidden)
        self.out_norm, self.down_norm = nn.LayerNorm(hidden), nn.LayerNorm(hidden)


def _after_attention(x: torch.Tensor, context: torch.Tensor, layer: Layer) -> torch.Tensor:
    x = layer.out_norm(x + F.dropout(layer.out(context), DROPOUT)).bfloat16()
    return layer.down_norm(x + F.dropout(layer.down(F.gelu(layer.up(x))), DROPOUT)).bfloat16()


def _step(encoder: Encoder, workload: Workload) -> Timer:
    """It does less than ours: no positions, types, norm or dropout in the embeddings, and no pooler."""
    with torch.device(DEVICE):
        layers = nn.ModuleList([Layer(encoder.hidden) for _ in range(encoder.depth)])
        table, head = nn.Embedding(BERT_VOCABULARY, encoder.hidden), nn.Linear(encoder.hidden, 2)
        ids = torch.randint(BERT_VOCABULARY, (sum(workload.lengths),))
    optimizer = torch.optim.AdamW(nn.ModuleList([layers, table, head]).parameters(), 1e-5, fused=True)
    cu, longest, tail = offsets(workload.lengths), max(workload.lengths), compiled(_after_attention)

    def step() -> None:
        with torch.autocast(DEVICE, torch.bfloat16):
            x = table(ids).bfloat16()
            for layer in layers:
                q, k, v = layer.qkv(x).view(len(x), 3, encoder.heads, -1).unbind(1)
                x = tail(x, flash(q, k, v, cu, cu, longest, longest, DROPOUT).reshape(x.shape), layer)
            loss = -head(x[cu[:-1].long()]).float().log_softmax(-1)[:, 0].mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return call_timer(step, graph=False, inference=False)
