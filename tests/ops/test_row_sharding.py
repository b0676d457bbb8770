"""Row-wise ops stay sharded on their rows, forward and backward, on every kind of mesh axis."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops
from jax_ops import Ragged
from tests.ops.spec import Draw, is_float

D = Draw("float32", "rows")
LENGTHS, IDS, HIDDEN, TABLE = np.int32([2, 0, 3, 1]), D.ints(5, 4, 3), D.floats(4, 3, 8), D.floats(9, 8)


def ragged(values):
    """Rows 0 to 5 of 8 are real. Inside `shard_map`, each shard is a batch of its own."""
    return Ragged(values, np.int32([0, 1, min(6, len(values))]), 5)


# {op: (a call of it, its operands with rows, its replicated operands)}
CALLS = {
    "linear": (lambda op, *args: op(*args, activation="swiglu"), [HIDDEN], [TABLE[:8] / 3, TABLE[0]]),
    "layer_norm": (lambda op, x, residual, *w: op(x, *w, residual=residual), [HIDDEN, HIDDEN**2], [*TABLE[:2]]),
    "rms_norm": (None, [HIDDEN], [TABLE[0]]),
    "rope": (lambda op, x, positions, f: op(x, positions, frequencies=f), [HIDDEN, LENGTHS], [TABLE[0, :3]]),
    "nested_linear": (lambda op, x, *w: op(ragged(x), *w).values, [D.floats(8, 8)], [TABLE, TABLE[:, 0]]),
    "nested_matmul": (lambda op, x, w: op(ragged(x), w).values, [D.floats(8, 9)], [TABLE]),
    "nested_addmm": (lambda op, b, x, w: op(b, ragged(x), w, alpha=2).values, [TABLE[:8], D.floats(8, 9)], [TABLE]),
    "nested_add": (lambda op, x, y: op(ragged(x), ragged(y)).values, [TABLE[:8], TABLE[1:]], []),
    "nested_softmax": (None, [D.floats(4, 2, 3, 3), LENGTHS], []),
    "bert_linear_residual": (lambda op, x, out, *w: op(x, *w, out), [HIDDEN, HIDDEN], [TABLE[:8], TABLE[0]]),
    "bert_embedding": (lambda op, ids, t, w: op(t, t, t, w, w, ids, ids, ids), [IDS], [TABLE, TABLE[0]]),
    "kv_append": (None, [D.floats(4, 5, 1, 8), D.floats(4, 2, 1, 8), LENGTHS], []),
    "gpt_embedding": (
        lambda op, ids, prompt, t: op(t, t, ids, prompt_embedding=prompt, prompt_id_start=3)[0],
        [IDS, HIDDEN],
        [TABLE],
    ),
    "gpt_soft_prompt_embedding": (
        lambda op, ids, n, prompt, t: op(t, t, ids[:, None], n[:, None], prompt, n)[0],
        [IDS, LENGTHS, HIDDEN],
        [TABLE],
    ),
    "build_decoder_attention_mask": (lambda op, n: op(n, 3, n, 3), [LENGTHS], []),
    "last_token_hidden_state": (None, [HIDDEN, LENGTHS], []),
    "tile_gpt_inputs": (lambda op, ids, n: op(ids, n, 2), [IDS, LENGTHS], []),
    "uncompact_outputs": (lambda op, index, compact: op(compact, index), [LENGTHS], [TABLE]),
    "uncompact_caches": (
        lambda op, k, v, index, compact: op(k, v, compact, compact, index),
        [D.floats(4, 1, 2, 5, 4), D.floats(4, 1, 5, 8), LENGTHS],
        [HIDDEN[:, None]],
    ),
    "update_padding_count": (lambda op, count, n: op(count, n, 3), [LENGTHS, LENGTHS], []),
    "mask_padding_tokens": (lambda op, masked, n: op(masked, n, 3), [IDS > 3, LENGTHS], []),
    "sum_length_dimension": (None, [HIDDEN, LENGTHS], []),
    "set_alibi_mask_value": (
        lambda op, x, n, slopes: op(x, n > 2, n, slopes, n),
        [HIDDEN[:, :, None], LENGTHS],
        [TABLE[0, :3]],
    ),
}


def with_gradients(function):
    def both(*args):
        loss = lambda *args: sum(jnp.sin(x.astype(jnp.float32)).sum() for x in jax.tree.leaves(function(*args)))
        floats = [i for i, x in enumerate(args) if is_float(x)]
        return function(*args), jax.grad(loss, floats)(*args) if floats else ()

    return jax.jit(both)


@pytest.mark.parametrize("name", CALLS)
def test_rows_stay_sharded(name):
    call, rows, replicated = CALLS[name]
    call = call or (lambda op, *args: op(*args))
    function = lambda *args: call(getattr(jax_ops, name), *args)
    twin = lambda *args: call(getattr(jax_ops, f"ref_{name}"), *args)
    specs = (*[P("x")] * len(rows), *[P()] * len(replicated))

    def shard_by_shard(*args):
        shards = zip(*(jnp.split(x, 4) for x in args[: len(rows)]), strict=True)
        return jax.tree.map(lambda *xs: jnp.concatenate(xs), *(twin(*shard, *args[len(rows) :]) for shard in shards))

    whole = with_gradients(twin)(*rows, *replicated)
    for style in ("auto", "explicit", "shard_map"):
        kind = AxisType.Explicit if style == "explicit" else AxisType.Auto
        mesh = jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))
        sharded, expected = function, whole
        if style == "shard_map":
            sharded = jax.shard_map(function, mesh=mesh, in_specs=specs, out_specs=P("x"))
            if name.startswith("nested") and name != "nested_softmax":
                expected = with_gradients(shard_by_shard)(*rows, *replicated)
        args = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(rows + replicated, specs, strict=True)]
        with jax.set_mesh(mesh):
            compiled = with_gradients(sharded).lower(*args).compile()
            results = compiled(*args)
        assert "all-gather" not in compiled.as_text(), style
        assert all(x.sharding.spec[0] == "x" for x in jax.tree.leaves(results[0])), style
        for result, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-4, err_msg=style)
