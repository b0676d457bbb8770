import numpy as np

from jax_ops.ops.layers import LayerWeights, bert_layers
from tests.ops.cases.attention import qkv_oracle
from tests.ops.cases.linear import has_gemm, linear_oracle
from tests.ops.cases.norm import layer_norm
from tests.ops.spec import Args, Spec, offsets


def layers_oracle(x, cuts, layers, *, heads, activation, epsilon, max_seq_len):
    for w in layers:
        qkv = linear_oracle(x, w.qkv_weight, w.qkv_bias).reshape(len(x), 3 * heads, -1)
        x = x + linear_oracle(qkv_oracle(qkv, cuts).reshape(x.shape), w.out_weight, w.out_bias)
        x = layer_norm(x, w.out_norm_weight, w.out_norm_bias, epsilon)
        x = x + linear_oracle(linear_oracle(x, w.up_weight, w.up_bias, activation), w.down_weight, w.down_bias)
        x = layer_norm(x, w.down_norm_weight, w.down_norm_bias, epsilon)
    return x


def stack(lengths, depth, width, heads, inner):
    def case(d):
        dense = lambda n, k: (d.floats(n, k, scale=k**-0.5), d.floats(n, scale=0.1))
        norm = lambda: (d.floats(width, scale=0.1, shift=1), d.floats(width, scale=0.1))
        parts = lambda: (
            *dense(3 * width, width),
            *dense(width, width),
            *norm(),
            *dense(inner, width),
            *dense(width, inner),
            *norm(),
        )
        layers = [LayerWeights(*parts()) for _ in range(depth)]
        settings = {"heads": heads, "max_seq_len": max(lengths), "activation": "gelu", "epsilon": 1e-12}
        return Args(d.floats(sum(lengths) + 2, width), offsets(lengths), layers, **settings)

    return case


SPECS = [
    Spec(
        bert_layers,
        layers_oracle,
        has_kernel=lambda platform, arrays: has_gemm(platform, [None, arrays[2]]),
        tolerance=5e-6,
        cases={
            "one layer": stack([3, 0, 5], 1, 32, 1, 64),
            "few rows": stack([70, 9], 3, 128, 2, 160),
            "fused norms": stack(np.arange(75).tolist(), 2, 384, 12, 192),
        },
    )
]
