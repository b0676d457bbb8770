"""Random data and timers for rows written in PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from benchmarks.harness.sizes import sized
from benchmarks.harness.timing import DEVICE_LOOP, Run, Timer, calls_in_a_run, input_sets

DEVICE = sized("cuda", "cpu")


def rand(*shape: int, scale: float = 1.0) -> torch.Tensor:
    return torch.randn(*shape, device=DEVICE, dtype=torch.bfloat16).mul_(scale)


def offsets(lengths: Sequence[int]) -> torch.Tensor:
    return torch.tensor([0, *lengths], device=DEVICE).cumsum(0).int()


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile`, specialised to each shape that the worker meets."""
    torch._dynamo.config.recompile_limit = 64
    return torch.compile(function, dynamic=False, backend=sized("inductor", "eager"))


def flash(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_q: torch.Tensor,
    cu_k: torch.Tensor,
    max_q: int,
    max_k: int,
    dropout: float = 0.0,
    *,
    causal: bool = False,
    window: int | None = None,
) -> torch.Tensor:
    """FlashAttention-2 on packed sequences. A query sees the keys up to `window` away, on either side."""
    sides = {} if window is None else {"window_size_left": window, "window_size_right": window}
    return torch.ops.aten._flash_attention_forward(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, False, **sides)[
        0
    ]


def repeat(function: Callable[[], Any], graph: bool = True, inference: bool = True) -> Run:
    """For a `Timer` of one's own: warms `function` up, and by default replays it from a CUDA graph."""
    with torch.inference_mode(inference):
        for _ in range(3):
            function()
        _synchronize()
        captured = torch.cuda.CUDAGraph() if graph and DEVICE == "cuda" else None
        if captured:
            with torch.cuda.graph(captured):
                function()

    def run(times: int) -> None:  # holds on to `function`, and so to the tensors that the graph reads
        start = captured.replay if captured else function
        with torch.inference_mode(inference):
            for _ in range(times):
                start()
        _synchronize()

    return run


def call_timer(function: Callable[[], Any], *, graph: bool = True, inference: bool = True, calls: int = 1) -> Timer:
    """The wall-clock time of `function()`: for whole models."""
    repeat(function, False, inference)
    return Timer(lambda: repeat(function, graph, inference), calls)


def op_timer(
    function: Callable[..., Any], make_args: Callable[[], Sequence[Any]], *, shared: Sequence[Any] = ()
) -> Timer:
    """The device time of `function(*make_args(), *shared)`, from many calls in one graph on rotating inputs."""
    args = make_args()
    with torch.inference_mode():
        calls, sets = calls_in_a_run(_nbytes((args, shared, function(*args, *shared)))), input_sets(_nbytes(args))

    def load() -> Run:
        inputs = [make_args() for _ in range(sets)]
        return repeat(lambda: [function(*inputs[call % sets], *shared) for call in range(calls)])

    return Timer(load, calls, loop=DEVICE_LOOP)


def release_memory() -> None:
    """Hands cached GPU memory back, for the other workers."""
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def _nbytes(tree: Any) -> int:
    return sum(leaf.nbytes for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor))
