"""Packed attention with every variant, and its gradients, in float64. Written from the formula in docs/ops.md."""

import itertools

import jax
import numpy as np

TABLES = ("alibi_slopes", "relative_bias", "sinks")


def hashed_factors(seeds, rows, keys, rate):
    """`[heads, rows, keys]`, from a seed for each head."""

    def mix(x):
        for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B), (16, 1)):
            x = (x ^ x >> shift) * factor % 2**32
        return x

    seeds = np.asarray(seeds, np.uint64)[:, None, None]
    rows, keys = np.array(rows, np.uint64)[:, None], np.arange(keys, dtype=np.uint64)
    draws = mix((mix(seeds ^ mix(rows)) + keys * 0x9E3779B9) % 2**32)
    return (draws >> 8 >= int(rate * 2**24)) / (1 - rate)


def dropout_factors(heads, rows, keys, *, dropout_key=None, dropout_rate=0, **limits):
    return hashed_factors(jax.random.bits(dropout_key, (heads,)), rows, keys, dropout_rate) if dropout_rate else 1


class Sequence:
    """The queries in the rows `queries` over the keys in the rows `keys`. Its arrays have their heads first."""

    def __init__(
        self,
        q,
        k,
        v,
        queries,
        keys,
        *,
        scale=None,
        causal=False,
        local_window_size=None,
        softcap=None,
        alibi_slopes=None,
        relative_bias=None,
        sinks=None,
        **dropout,
    ):
        self.queries, self.keys = queries, keys
        heads, size = q.shape[1:]
        self.q = q[queries].swapaxes(0, 1)
        self.k, self.v = (x[keys].swapaxes(0, 1).repeat(heads // x.shape[1], axis=0) for x in (k, v))
        length_q, length_k = self.q.shape[1], self.k.shape[1]
        self.ahead = np.arange(length_k) - np.arange(length_k - length_q, length_k)[:, None]

        scale = size**-0.5 if scale is None else scale
        scores = scale * self.q @ self.k.swapaxes(1, 2)
        self.by_product = scale  # a score's derivative by q . k
        if softcap is not None:
            self.by_product = scale * (1 - np.tanh(scores / softcap) ** 2)
            scores = softcap * np.tanh(scores / softcap)
        if alibi_slopes is not None:
            scores -= alibi_slopes[:, None, None] * abs(self.ahead)
        if relative_bias is not None:
            radius = relative_bias.shape[1] // 2
            self.entries = self.ahead.clip(-radius, radius) + radius
            scores += relative_bias[:, self.entries]
        if causal:
            scores[:, self.ahead > 0] = -np.inf
        if local_window_size is not None:
            left, right = np.broadcast_to(local_window_size, 2)
            scores[:, (self.ahead < -left) | (self.ahead > right)] = -np.inf

        sink = -np.inf if sinks is None else sinks[:, None]
        self.lse = np.logaddexp(np.logaddexp.reduce(scores, axis=-1, initial=-np.inf), sink)
        divisor = np.where(self.lse == -np.inf, 0, self.lse)
        self.probabilities, self.sink_probabilities = np.exp(scores - divisor[..., None]), np.exp(sink - divisor)
        self.kept = dropout_factors(heads, range(queries.start, queries.stop), length_k, **dropout)
        self.out = (self.probabilities * self.kept) @ self.v

    def add_gradients(self, sums, d_out, d_lse):
        """To `sums`, which has an array for q, k, v and each table that was given."""
        d_out = d_out[self.queries].swapaxes(0, 1)
        d_lse = np.where(self.lse == -np.inf, 0, d_lse[self.queries].T)
        through_denominator = d_lse - (d_out * self.out).sum(-1)
        d_scores = self.probabilities * (self.kept * (d_out @ self.v.swapaxes(1, 2)) + through_denominator[..., None])
        d_products = d_scores * self.by_product

        kv_heads = sums["k"].shape[1]
        sum_groups = lambda x: sum(x[i :: len(x) // kv_heads] for i in range(len(x) // kv_heads)).swapaxes(0, 1)
        sums["q"][self.queries] += (d_products @ self.k).swapaxes(0, 1)
        sums["k"][self.keys] += sum_groups(d_products.swapaxes(1, 2) @ self.q)
        sums["v"][self.keys] += sum_groups((self.probabilities * self.kept).swapaxes(1, 2) @ d_out)
        if "alibi_slopes" in sums:
            sums["alibi_slopes"] -= (d_scores * abs(self.ahead)).sum((1, 2))
        if "relative_bias" in sums:
            for row, d_head in zip(sums["relative_bias"], d_scores, strict=True):
                row += np.bincount(self.entries.ravel(), d_head.ravel(), len(row))
        if "sinks" in sums:
            sums["sinks"] += (self.sink_probabilities * through_denominator).sum(1)


def sequences(q, k, v, cuts_q, cuts_k=None, **how):
    spans = zip(itertools.pairwise(cuts_q), itertools.pairwise(cuts_q if cuts_k is None else cuts_k), strict=True)
    return (Sequence(q, k, v, slice(q0, q1), slice(*keys), **how) for (q0, q1), keys in spans if q0 < q1)


def attention_oracle(q, k, v, *cuts, return_lse=False, **how):
    out, lse = np.zeros(q.shape), np.full(q.shape[:2], -np.inf)
    for sequence in sequences(q, k, v, *cuts, **how):
        out[sequence.queries], lse[sequence.queries] = sequence.out.swapaxes(0, 1), sequence.lse.T
    return (out, lse) if return_lse else out


def gradients_oracle(d_out, d_lse, q, k, v, *cuts, **how):
    """`{operand's name: its gradient}`."""
    operands = {"q": q, "k": k, "v": v} | {name: how[name] for name in TABLES if name in how}
    sums = {name: np.zeros(x.shape) for name, x in operands.items()}
    for sequence in sequences(q, k, v, *cuts, **how):
        sequence.add_gradients(sums, d_out, d_lse)
    return sums
