"""The attention table: the shapes that our side and both peers share."""

from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.harness import sized
from benchmarks.harness.sizes import log_normal


class Shape(NamedTuple):
    lengths: list[int]
    heads: int
    kv_heads: int
    head_size: int
    causal: bool = False
    window: tuple[int, int] | None = None  # how many keys a query sees before it, and after it

    @property
    def tokens(self) -> int:
        return sum(self.lengths)

    @property
    def longest(self) -> int:
        return max(self.lengths)

    def arrays(self, *rows: int, gradients: bool) -> list[tuple[int, ...]]:
        """The shapes of q, k and v, and with `gradients` that of the result's cotangent."""
        q, kv = (*rows, self.heads, self.head_size), (*rows, self.kv_heads, self.head_size)
        return [q, kv, kv, q] if gradients else [q, kv, kv]


def _tiny(shape: Shape) -> Shape:
    lengths = [2 + length % 15 for length in shape.lengths[:3]]
    return shape._replace(lengths=lengths, heads=2 * shape.heads // shape.kv_heads, kv_heads=2)


_SHAPES = {
    "causal-d128": Shape([2048] * 8, 32, 8, 128, causal=True),
    "causal-texts-d128": Shape(log_normal(40, 300, 0.9, 4096, seed=56), 32, 8, 128, causal=True),
    "long-d64": Shape([8192] * 2, 12, 12, 64),
    "causal-d256": Shape([2048] * 4, 8, 4, 256, causal=True),
    "texts-d96": Shape(log_normal(110, 120, 0.8, 512, seed=4), 16, 16, 96),
    "window-texts-d64": Shape(log_normal(24, 500, 0.9, 8192, seed=22), 12, 12, 64, window=(64, 64)),
    "causal-window-d128": Shape([8192] * 2, 32, 8, 128, causal=True, window=(1024, 0)),
}


def cases(*names: str) -> Iterator[tuple[str, Shape, bool]]:
    """Each case's name, its shape, and whether it includes the backward pass. Without `names`, of all shapes."""
    for name in names or _SHAPES:
        shape = sized(_SHAPES[name], _tiny(_SHAPES[name]))
        yield f"attention/{name}/forward", shape, False
        yield f"attention/{name}/gradients", shape, True
