"""PyTorch's attention, add-norm and linear layers, and the limits that cuBLAS and a copy set."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.harness import TEXTS, Row, Timer, Workload, sized
from benchmarks.harness.sizes import ATTENTION_HEADS, TOKENS
from benchmarks.harness.torch_side import compiled, flash, offsets, op_timer, rand, repeat


def rows() -> Iterator[Row]:
    yield Row("copy/2GiB-moved/torch", _copy)
    yield Row("add_norm/16384x768/compiled", _add_norm)
    yield Row("add_norm/16384x768/add-only", op_timer, torch.add, _two_inputs)
    for n, k in [(2304, 768), (768, 768), (3072, 768), (768, 3072)]:
        yield Row(f"linear/{n}x{k}/cublas", _linear, n, k, F.linear)
    yield Row("linear_gelu/3072x768/cublas-then-erf", _linear, 3072, 768, lambda *args: F.gelu(F.linear(*args)))
    yield Row("linear_gelu_tanh/3072x768/cublas-epilogue", _linear, 3072, 768, _tanh_gelu_epilogue)
    for k in (768, 3072):
        yield Row(f"linear_residual/768x{k}/cublas-then-add", _linear_residual, 768, k)
    for head_dim in (64, 32):
        for name, workload in TEXTS.items():
            yield Row(f"attention/d{head_dim}/{name}/flash", _flash, head_dim, workload)
    yield Row("attention/d64/full/cudnn-dense", _cudnn_dense, 64, TEXTS["full"])


def _copy() -> Timer:
    def load() -> Any:
        source, target = rand(2, sized(1 << 29, 16))
        return repeat(lambda: target.copy_(source), graph=False)

    load()
    return Timer(load)


def _two_inputs() -> list[torch.Tensor]:
    return [rand(TOKENS, 768), rand(TOKENS, 768)]


def _add_norm() -> Timer:
    add_norm = compiled(lambda a, b, gain, shift: F.layer_norm(a + b, (768,), gain, shift))
    return op_timer(add_norm, _two_inputs, shared=[rand(768), rand(768)])


def _tanh_gelu_epilogue(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    return torch._addmm_activation(bias, x, weight.T, use_gelu=True)


def _linear(n: int, k: int, layer: Callable[..., torch.Tensor]) -> Timer:
    return op_timer(layer, lambda: [rand(TOKENS, k)], shared=[rand(n, k, scale=0.03), rand(n)])


def _linear_residual(n: int, k: int) -> Timer:
    layer = lambda x, residual, weight, bias: F.linear(x, weight, bias).add_(residual)
    return op_timer(layer, lambda: [rand(TOKENS, k), rand(TOKENS, n)], shared=[rand(n, k, scale=0.03), rand(n)])


def _flash(head_dim: int, workload: Workload) -> Timer:
    (lengths, max_len), cu = workload, offsets(workload.lengths)
    make_qkv = lambda: rand(sum(lengths), 3, ATTENTION_HEADS, head_dim).unbind(1)
    return op_timer(flash, make_qkv, shared=[cu, cu, max_len, max_len])


def _cudnn_dense(head_dim: int, workload: Workload) -> Timer:
    def attend(*qkv: torch.Tensor) -> torch.Tensor:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(*qkv)

    return op_timer(
        attend, lambda: rand(3, len(workload.lengths), ATTENTION_HEADS, workload.max_len, head_dim).unbind()
    )
