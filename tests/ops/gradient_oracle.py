"""Attention and its gradients in float64, written out by hand."""

import numpy as np


def attention_and_gradients(q, k, v, cotangent, scale, visible=True):
    """`(out, d_q, d_k, d_v)` for one sequence: `q, cotangent[Lq, H, D]`, `k, v[Lk, G, D]` and `visible[Lq, Lk]`."""
    kv_heads, group = k.shape[1], q.shape[1] // k.shape[1]
    q, cotangent = (np.asarray(x, np.float64).swapaxes(0, 1) for x in (q, cotangent))
    k, v = (np.asarray(x, np.float64).swapaxes(0, 1).repeat(group, axis=0) for x in (k, v))

    scores = np.where(visible, scale * q @ k.swapaxes(1, 2), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    weights /= weights.sum(-1, keepdims=True).clip(min=1)  # a sum is 0 where no key is visible, and else 1 or more
    out = weights @ v

    d_scores = scale * weights * (cotangent @ v.swapaxes(1, 2) - (cotangent * out).sum(-1, keepdims=True))
    sum_groups = lambda x: x.reshape(kv_heads, group, *x.shape[1:]).sum(1)
    d_k, d_v = sum_groups(d_scores.swapaxes(1, 2) @ q), sum_groups(weights.swapaxes(1, 2) @ cotangent)
    return [x.swapaxes(0, 1) for x in (out, d_scores @ k, d_k, d_v)]
