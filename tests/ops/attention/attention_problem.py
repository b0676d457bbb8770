"""One call of packed attention, whose results and gradients are held against the float64 oracle."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from jax_ops._core import extension
from tests.ops.attention.attention_oracle import attention_oracle, gradients_oracle
from tests.ops.cases.attention import tables
from tests.ops.spec import offsets


def tolerance(dtype):
    """Relative to the largest expected value."""
    return 2e-5 if dtype == np.float32 else 2 * float(jnp.finfo(dtype).eps)


def widened(tree):
    return jax.tree.map(lambda x: np.asarray(x).astype(np.float64), tree)


@dataclasses.dataclass
class Problem:
    floats: dict[str, np.ndarray]  # q, k, v and the tables, by their keywords
    lengths_q: list[int]
    lengths_k: list[int]
    keywords: dict[str, object]
    d_out: np.ndarray
    d_lse: np.ndarray | None  # None without `return_lse`
    fused: bool = False

    @classmethod
    def draw(
        cls, d, lengths_q, lengths_k, heads, kv_heads, size, alibi=False, radius=None, sinks=False, lse=False, **how
    ):
        """Without `lengths_k`, for `varlen_attention_qkv`. Spare rows are NaN, in the cotangents too.

        The queries are large, so that a few keys have most of the weight even in a long sequence.
        """
        fused = lengths_k is None
        lengths_k = lengths_q if fused else lengths_k
        k, v = (d.packed(lengths_k, kv_heads, size, spare=3 if fused else 5) for _ in "kv")
        floats = {"q": d.packed(lengths_q, heads, size, scale=2), "k": k, "v": v}
        floats |= tables(d, heads, alibi, radius, sinks)
        d_lse = d.packed(lengths_q, heads).astype(np.float32) if lse else None
        return cls(floats, lengths_q, lengths_k, how, d.packed(lengths_q, heads, size), d_lse, fused)

    @property
    def cuts(self):
        return offsets(self.lengths_q), offsets(self.lengths_k)

    def attend(self, floats, implementation="kernel"):
        how = self.keywords | floats | {"return_lse": self.d_lse is not None, "implementation": implementation}
        q, k, v = (how.pop(name) for name in "qkv")
        longest = max([0, *self.lengths_q, *self.lengths_k])
        if self.fused:
            qkv = jnp.concatenate([q, k, v], axis=1)
            return jax_ops.varlen_attention_qkv(qkv, self.cuts[0], max_seq_len=longest, num_kv_heads=k.shape[1], **how)
        return jax_ops.varlen_attention(q, k, v, *self.cuts, max_seq_len_q=longest, **how)

    def differentiate(self, floats, d_out, d_lse, implementation="kernel"):
        """The results, and under each operand's name its gradient."""
        results, pull_back = jax.vjp(functools.partial(self.attend, implementation=implementation), floats)
        if d_lse is None:
            return {"out": results, **pull_back(d_out)[0]}
        return {"out": results[0], "lse": results[1], **pull_back((d_out, d_lse))[0]}

    def expected(self):
        how = self.keywords | widened(self.floats)
        operands = *(how.pop(name) for name in "qkv"), *self.cuts
        out, lse = attention_oracle(*operands, return_lse=True, **how)
        d_lse = np.zeros_like(lse) if self.d_lse is None else self.d_lse
        results = {"out": out} if self.d_lse is None else {"out": out, "lse": lse}
        return results | gradients_oracle(*widened([self.d_out, d_lse]), *operands, **how)

    def assert_right(self, results, allowed=None):
        """The lse is never rounded to 16 bits, so only a GPU's approximate tanh loosens its tolerance."""
        expected, dtype = self.expected(), self.d_out.dtype
        assert results.keys() == expected.keys()
        errors = {}
        for name, wanted in expected.items():
            result, is_finite = widened(results[name]), np.isfinite(wanted)
            assert results[name].dtype == {**self.floats, "out": self.d_out, "lse": self.d_lse}[name].dtype
            np.testing.assert_array_equal(result[~is_finite], wanted[~is_finite], err_msg=name)
            # With one key to a query, gradients cancel to 0 from terms of about 1.
            largest = abs(wanted[is_finite]).max(initial=1)
            if name == "relative_bias":  # the rounding of `out` adds up over the rows, even where the terms cancel
                terms = (widened(self.d_out) * expected["out"])[: sum(self.lengths_q)]
                largest = max(largest, np.sqrt(np.square(terms).sum((0, 2))).max() / 2)
            limit = allowed or tolerance(dtype)
            if name == "lse":
                limit = min(limit, 2**-11 if "softcap" in self.keywords else 2e-5)
            errors[name] = float(abs(result[is_finite] - wanted[is_finite]).max(initial=0) / largest / limit)
        assert all(error <= 1 for error in errors.values()), f"errors, in units of the tolerance: {errors}"
        for name in ("out", "q", "k", "v"):
            rows = sum(self.lengths_k if name in ("k", "v") else self.lengths_q)
            assert not widened(results[name])[rows:].any(), f"{name} is not zero in the spare rows"

    def check_kernels(self, allowed=None):
        operands = self.floats, self.d_out, self.d_lse
        lowered = jax.jit(self.differentiate).lower(*operands)
        target = extension.target("varlen_attention_qkv" if self.fused else "varlen_attention")
        for suffix in ("with_lse", "backward"):
            assert f"custom_call @{target}_{suffix}(" in lowered.as_text()
        compiled = lowered.compile()
        results, again = (jax.device_get(compiled(*operands)) for _ in range(2))
        self.assert_right(results, allowed)
        assert [name for name in results if results[name].tobytes() != again[name].tobytes()] == []
        return results
