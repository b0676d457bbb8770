"""FlashAttention-2 on the attention table."""

from collections.abc import Iterator

import torch

from benchmarks.cases.ops.attention_shapes import Shape, cases
from benchmarks.harness import Row, Timer
from benchmarks.harness.torch_side import offsets, op_timer, rand


def rows() -> Iterator[Row]:
    for case, shape, gradients in cases():
        yield Row(f"{case}/flash", _flash, shape, gradients)


def _flash(shape: Shape, gradients: bool) -> Timer:
    cu, dropout = offsets(shape.lengths), 0.0
    problem = (cu, cu, shape.longest, shape.longest, dropout, shape.causal)
    window = {"window_size_left": shape.window[0], "window_size_right": shape.window[1]} if shape.window else {}

    def forward(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return torch.ops.aten._flash_attention_forward(q, k, v, *problem, return_debug_mask=False, **window)

    # The two calls that autograd would make, without its thread, which a CUDA graph would have to follow.
    def both_passes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, d_out: torch.Tensor) -> tuple[torch.Tensor, ...]:
        out, lse, rng_state, unused, _ = forward(q, k, v)
        backward = torch.ops.aten._flash_attention_backward
        return out, *backward(d_out, q, k, v, out, lse, *problem, rng_state, unused, **window)

    make_args = lambda: [rand(*size) for size in shape.arrays(shape.tokens, gradients=gradients)]
    return op_timer(both_passes if gradients else forward, make_args)
