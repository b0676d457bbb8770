"""`chain` gives the bits of the separate ops, from fewer calls. A CPU merges too here, so that the same C++ runs."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ops
from jax_ops import _extension
from jax_ops._core import chain, chain_plan, chain_runs, extension, gpus
from jax_ops.engine.bundling import Bundling
from jax_ops.ops.attention.decode import step_attention
from jax_ops.ops.linear.add_norm import linear_add_norm
from jax_ops.ops.linear.step import step_linear
from tests.ops.cases.decode import turns
from tests.ops.spec import Draw, offsets

ON_GPU = jax.default_backend() == "gpu"
HAS_GEMM = not ON_GPU or gpus.common().capability == gpus.HOPPER
needs_gemm = pytest.mark.skipif(not HAS_GEMM, reason="this GPU leaves the products to XLA")


@pytest.fixture(autouse=True)
def merge_on_the_cpu(monkeypatch):
    monkeypatch.setattr(chain_runs, "PLATFORMS", ("cpu", "cuda"))


@pytest.fixture
def on_hosts():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def dense(d, n, k):
    return d.floats(n, k, scale=k**-0.5), d.floats(n, scale=0.1)


def gains(d, width):
    return d.floats(width, scale=0.1, shift=1), d.floats(width, scale=0.1)


def encoder(x, cuts, layers, head_size=32):
    """Post-norm layers, whose weights may be of a wider type."""
    for layer in layers:
        qkv, out, out_norm, up, down, down_norm = jax.tree.map(lambda w: w.astype(x.dtype), layer)  # noqa: B023
        heads = jax_ops.linear(x, *qkv).reshape(len(x), -1, head_size)
        context = jax_ops.varlen_attention_qkv(heads, cuts, max_seq_len=len(x))
        x = linear_add_norm(context.reshape(x.shape), *out, x, *out_norm, 1e-12)
        x = linear_add_norm(jax_ops.linear(x, *up, activation="gelu"), *down, x, *down_norm, 1e-12)
    return x


def encoder_arguments(lengths=(3, 0, 5), depth=2, width=32, dtype="bfloat16"):
    d = Draw("float32", "encoder")
    shapes = [(dense, 3 * width, width), (dense, width, width), (gains, width)]
    shapes += [(dense, 4 * width, width), (dense, width, 4 * width), (gains, width)]
    layers = [[draw(d, *shape) for draw, *shape in shapes] for _ in range(depth)]
    return Draw(dtype, "rows").floats(sum(lengths), width), offsets(lengths), layers


def decoder(x, caches, table, lengths, rotation, layers):
    """One step of pre-norm layers. Every other one has a window."""
    new_caches = []
    for index, ((gain, qkv, out, up, down), cache) in enumerate(zip(layers, caches, strict=True)):
        heads = step_linear(x, qkv, norm="rms", norm_weight=gain).reshape(len(x), -1, cache[0].shape[3])
        window = 300 if index % 2 else None
        context, *cache = step_attention(heads, *cache, table, lengths, rotation=rotation, local_window_size=window)
        x = step_linear(context.reshape(x.shape), out, residual=x)
        x = step_linear(step_linear(x, up, norm="layer", norm_weight=gain, activation="swiglu"), down, residual=x)
        new_caches.append(cache)
    return x, new_caches


def decoder_arguments(lengths=(3, 0), capacity=4, depth=2, width=64, head_size=32, page_size=2):
    d = Draw("bfloat16", "decoder")
    shapes = [(width + 2 * head_size, width), (width, width), (4 * width, width), (width, 2 * width)]
    layers = [(gains(d, width)[0], *(dense(d, *shape)[0] for shape in shapes)) for _ in range(depth)]
    rows = len(lengths)
    table = d.rng.permutation(rows * -(-capacity // page_size)).astype(np.int32).reshape(rows, -1)
    caches = [[d.floats(table.size, page_size, 1, head_size) for _ in "kv"] for _ in range(depth)]
    return d.floats(rows, width), caches, table, np.int32(lengths), turns(d, rows, head_size), layers


def handlers(lowered):
    return re.findall(r"custom_call @jax_ops_(\w+)", lowered.as_text())


def assert_same(results, expected):
    assert jax.tree.structure(results) == jax.tree.structure(expected)
    for result, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        assert result.dtype == wanted.dtype and np.isfinite(np.float32(wanted)).all()
        if not np.array_equal(np.float32(result), np.float32(wanted)):  # NumPy's report is slow for large caches
            np.testing.assert_array_equal(np.float32(result), np.float32(wanted))


def check(function, arguments, calls, repeats=1):
    """The chain makes these `calls`, and gives what the separate ops give."""
    arguments = jax.device_put(arguments)
    expected = jax.jit(function)(*arguments)
    lowered = jax.jit(chain(function)).lower(*arguments)
    assert [name for name in handlers(lowered) if name != "attention_schedule"] == calls
    compiled = lowered.compile()
    for results in [compiled(*arguments) for _ in range(repeats)]:
        assert_same(results, expected)


@needs_gemm
def test_light_encoder():
    check(encoder, encoder_arguments(), ["chain"])


@pytest.mark.parametrize("rows", [2, pytest.param(70, marks=needs_gemm)], ids=["few rows", "general layers"])
def test_light_decoder(rows):
    check(decoder, decoder_arguments([3, 0] * (rows // 2)), ["chain"])


@pytest.mark.gpu
@needs_gemm
@pytest.mark.parametrize("lengths", [[9], [130, 1, 0, 512, 77], list(range(20, 150))], ids=["9", "720", "10985"])
@pytest.mark.parametrize("width, head_size", [(384, 32), (768, 64), (768, 128)])
def test_encoders_of_real_sizes(width, head_size, lengths):
    check(functools.partial(encoder, head_size=head_size), encoder_arguments(lengths, 3, width), ["chain"], repeats=20)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 16, pytest.param(96, marks=needs_gemm)])
@pytest.mark.parametrize("width, head_size, capacity", [(576, 64, 200), (1024, 128, 600)])
def test_decoding_steps_of_real_sizes(width, head_size, capacity, rows):
    lengths = np.linspace(capacity, 0, rows).astype(int)
    check(decoder, decoder_arguments(lengths, capacity, 4, width, head_size, 16), ["chain"], repeats=20)


def two_norms(epsilon):
    """In place, so that each call has the same buffers."""
    weight = jnp.ones(64)
    norm = functools.partial(jax_ops.rms_norm, epsilon=epsilon, implementation="kernel")
    program = jax.jit(chain(lambda x, weight: norm(norm(x, weight), weight)), donate_argnums=0)

    def call_and_check(x):
        expected = np.float64(jnp.copy(x))
        for _ in range(2):
            expected /= np.sqrt((expected**2).mean(axis=1, keepdims=True) + epsilon)
        x = program(x, weight)
        np.testing.assert_allclose(jnp.copy(x), expected, rtol=1e-4)
        return x

    return call_and_check


@pytest.mark.gpu
def test_a_chain_that_meets_its_buffers_again_is_replayed():
    call, x = two_norms(0.5), jax.device_put(Draw("float32", "rows").floats(3, 64))
    other = jnp.copy(x)
    for _ in range(12):
        x = call(x)
    _extension.spoil_launches(True)
    try:
        call(x)
        with pytest.raises(jax.errors.JaxRuntimeError, match="CUDA: invalid"):
            call(other)
    finally:
        _extension.spoil_launches(False)


@pytest.mark.gpu
def test_each_chain_replays_its_own_kernels_on_its_own_buffers():
    """There are more of those than graphs are kept."""
    calls, d = [two_norms(0.5), two_norms(3.0)], Draw("float32", "rows")
    arrays = [jax.device_put(d.floats(3, 64)) for _ in range(40)]
    for i in [*range(40), 0, 39]:
        for call in calls * 6:
            arrays[i] = call(arrays[i])


@needs_gemm
def test_the_vectors_of_a_bundle_are_read_in_place():
    x, cuts, layers = encoder_arguments()
    leaves, structure = jax.tree.flatten(jax.tree.map(lambda weight: weight.astype(x.dtype), layers))
    bundling = Bundling.of(leaves, leaves)
    arrays = bundling.join(leaves)
    assert len(arrays) == 1 + sum(leaf.ndim == 2 for leaf in leaves)

    bundled = chain(lambda arrays: encoder(x, cuts, structure.unflatten(bundling.split(arrays))))
    lowered = jax.jit(bundled).lower(arrays)
    assert_same(lowered.compile()(arrays), jax.jit(encoder)(x, cuts, structure.unflatten(leaves)))
    assert "slice" not in lowered.compile().as_text().partition("ENTRY")[2]


def test_donated_caches_are_not_copied():
    arguments = decoder_arguments(capacity=37)
    program = jax.jit(chain(decoder), donate_argnums=1).lower(*arguments).compile().as_text()
    assert set(re.findall(r"= \w+\[38,2,1,32\]\S* ([\w-]+)\(", program)) == {"parameter", "get-tuple-element"}


def project(x, weight, residual=None):
    return step_linear(x, weight, residual=residual)


def other_work_between(x, w):
    return project(project(jnp.tanh(project(project(x, w), w)), w), w)


def other_work_aside(x, w):
    return project(project(x, w), jnp.tanh(w))


def a_weight_from_within(x, w):
    return project(project(x, project(project(w, w), w)), w)


def a_residual_that_lives_on(x, w):
    first = project(x, w)
    second = project(project(first, w), w, residual=first)
    return project(first, w, residual=second)


def a_residual_that_is_the_input(x, w):
    first = project(x, w)
    return project(first, w, residual=first)


def results_from_the_middle(x, w):
    first = project(x, w)
    second = project(x, w, residual=first)
    return {"first": first.reshape(-1), "second": second, "third": project(second, w), "x": x}


def norms_with_sums(x, w):
    normed, total = jax_ops.rms_norm(project(x, w), w[0], residual=x)
    return jax_ops.bert_add_norm(normed, total, w[1], w[2])


def nested_chains(x, w):
    return project(chain(other_work_aside)(x, w), np.eye(32, dtype=x.dtype))


def one_cache_updated_twice(x, w):
    cache, table, lengths = w.reshape(2, 64, 1, 8), np.int32([[1], [0]]), np.int32([3, 9])
    first = step_attention(project(x, w).reshape(2, 4, 8), cache, cache, table, lengths)
    return first, step_attention(project(x, w.T).reshape(2, 4, 8), cache, cache, table, lengths + 1)


@pytest.mark.parametrize(
    "function, calls",
    [
        (project, ["step_linear"]),
        (other_work_between, ["chain", "chain"]),
        (other_work_aside, ["chain"]),
        (a_residual_that_lives_on, ["chain"]),
        (a_residual_that_is_the_input, ["chain"]),
        (results_from_the_middle, ["chain"]),
        (norms_with_sums, ["chain"]),
        (nested_chains, ["chain"]),
        (one_cache_updated_twice, ["chain", "step_attention"]),
    ],
)
def test_where_runs_end(function, calls):
    d = Draw("bfloat16", "runs")
    check(function, (d.floats(2, 32), dense(d, 32, 32)[0]), calls)


def test_an_operand_that_is_read_before_the_wait_ends_the_run():
    d = Draw("bfloat16", "early")
    check(a_weight_from_within, (d.floats(2, 8), d.floats(8, 8)), ["chain", "chain"])


@pytest.mark.parametrize("seed", range(20))
def test_arrays_that_live_together_share_no_memory(seed):
    rng = np.random.default_rng(seed)
    accesses, sizes = [], {}
    for _ in range(40):
        reads = rng.choice(list(sizes)[-5:], rng.integers(3)).tolist() if sizes else []
        old = reads[0] if reads and rng.random() < 0.5 else None
        writes = list(range(len(sizes), len(sizes) + rng.integers(1, 3)))
        sizes |= {array: int(rng.integers(1, 2000)) for array in writes}
        sizes[writes[0]] = sizes.get(old, sizes[writes[0]])
        accesses.append(chain_plan.Access(reads, writes, old))
    results = set(rng.choice(list(sizes), 4).tolist())
    buffers = chain_plan.plan(accesses, sizes, results)

    def overlap(a, b):
        if a.result is not None or b.result is not None:
            return a.result == b.result
        return a.offset < b.end and b.offset < a.end

    intact = set()
    for reads, writes, old in accesses:
        assert not any(overlap(buffers[a], buffers[b]) for a, b in itertools.combinations(writes, 2))
        assert intact.issuperset(reads)
        for array in writes:
            lost = {other for other in intact if overlap(buffers[array], buffers[other])}
            assert [read for read in reads if read in lost] in ([], [old] if array == writes[0] else [])
            intact = intact - lost | {array}
    assert intact >= results and all(buffers[array].result == array for array in results)
    for array, buffer in buffers.items():
        assert buffer.size == sizes[array] and buffer.offset % chain_plan.ALIGNMENT == 0
        assert buffer.result is not None or buffer.end <= chain_plan.workspace_bytes(buffers)


def lowered_for_hopper(function, arguments):
    if "cuda" not in extension.PLATFORMS or gpus.common().capability != gpus.HOPPER:
        pytest.skip("needs the CUDA kernels, and a Hopper or no GPU")
    return jax.jit(chain(function)).trace(*arguments).lower(lowering_platforms=("cuda",))


def recorded_steps(lowered):
    """The handler and the operands' numbers of each step of the one merged call."""
    text = lowered.as_text()
    names = dict(re.findall(r'kind(\d+) = {[^}]*handler = "(\w+)"', text))
    words = iter(np.frombuffer(bytes.fromhex(re.search(r'steps = dense<"0x(\w+)"', text)[1]), np.int64).tolist())
    steps = []
    for kind in words:
        operands, _ = ([next(words) for _ in range(next(words))] for _ in range(2))
        next(words)
        steps.append((names[str(kind)], operands))
    return steps


@pytest.mark.parametrize(
    "rows, norm, widths", [(100, ["linear", "bert_add_norm"], 5), (4096, ["linear_add_norm"], 4)], ids=["few", "many"]
)
def test_an_encoder_on_hopper_is_a_schedule_and_one_call_in_little_memory(rows, norm, widths):
    lowered = lowered_for_hopper(encoder, encoder_arguments([rows], 3, 384))
    assert handlers(lowered) == ["attention_schedule", "chain"]
    assert [name for name, _ in recorded_steps(lowered)] == [
        "linear",
        "varlen_attention_qkv",
        *norm,
        "linear",
        *norm,
    ] * 3
    workspace = int(re.search(r"tensor<(\d+)xui8>", lowered.as_text())[1])
    assert workspace <= widths * rows * 384 * 2 + chain_plan.ALIGNMENT


def test_a_step_on_hopper_is_one_call():
    lowered = lowered_for_hopper(decoder, decoder_arguments())
    assert handlers(lowered) == ["chain"]
    assert [name for name, _ in recorded_steps(lowered)].count("step_linear") == 8


def test_a_cpu_keeps_the_ops_apart(monkeypatch, on_hosts):
    monkeypatch.undo()
    assert set(handlers(jax.jit(chain(decoder)).lower(*decoder_arguments()))) == {"step_linear", "step_attention"}


def loss(function):
    return lambda x, cuts, layers: jnp.sin(function(x, cuts, layers)).sum()


TRANSFORMATIONS = {
    "jvp": lambda f: lambda x, *rest: jax.jvp(lambda x: f(x, *rest), [x], [x[::-1]]),
    "grad": lambda f: jax.grad(loss(f), (0, 2)),
    "grad of jit": lambda f: jax.grad(loss(jax.jit(f))),
    "remat": lambda f: jax.grad(loss(jax.checkpoint(f))),
    "vmap": lambda f: lambda x, *rest: jax.vmap(f, (0, None, None))(jnp.stack([x, -x]), *rest),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations_see_the_separate_ops(name, on_hosts):
    arguments, transform = encoder_arguments(depth=1, dtype="float32"), TRANSFORMATIONS[name]
    chained, plain = (jax.jit(transform(f)).lower(*arguments) for f in (chain(encoder), encoder))
    assert set(handlers(chained)) == set(handlers(plain))
    compare = functools.partial(np.testing.assert_allclose, atol=1e-5)
    jax.tree.map(compare, chained.compile()(*arguments), plain.compile()(*arguments))


def test_wrong_values_raise_when_eager_and_are_reported_under_checkify():
    x, caches, table, lengths, *rest = decoder_arguments(depth=1)
    assert_same(chain(decoder)(x, caches, table, lengths, *rest), decoder(x, caches, table, lengths, *rest))
    with pytest.raises(ValueError, match="step_attention: lengths holds 12"):
        chain(decoder)(x, caches, table, lengths + 9, *rest)
    error, _ = jax.jit(checkify.checkify(chain(decoder)))(x, caches, table, lengths + 9, *rest)
    assert "step_attention: lengths holds 12" in error.get()


def test_side_effects_still_happen(on_hosts):
    seen = []

    def function(x):
        jax.debug.callback(seen.append, project(x, x)[0, 0])
        return project(project(x, x), x)

    jax.block_until_ready(jax.jit(chain(function))(np.ones((8, 8), np.float32)))
    jax.effects_barrier()
    assert seen == [8]


def test_a_closure_is_read_anew_at_each_call(on_hosts):
    state = {"weight": np.eye(8, dtype=np.float32)}
    function = chain(lambda x: project(project(x, state["weight"]), state["weight"]))
    assert function(np.ones((1, 8), np.float32))[0, 0] == 1
    state["weight"] = 2 * state["weight"]
    assert function(np.ones((1, 8), np.float32))[0, 0] == 4


def test_export():
    arguments = decoder_arguments(depth=1)
    exported = jax.export.export(jax.jit(chain(decoder)), disabled_checks=jax_ops.export_exemptions())(*arguments)
    assert_same(jax.export.deserialize(exported.serialize()).call(*arguments), jax.jit(decoder)(*arguments))


def host_mesh(axis_type):
    return jax.make_mesh((2,), ("rows",), (axis_type,), devices=jax.devices("cpu")[:2])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_rows_stay_sharded(axis_type, on_hosts):
    d = Draw("float32", "sharded")
    x, weight = d.floats(4, 8), d.floats(8, 8)
    sharded = jax.device_put(x, NamedSharding(host_mesh(axis_type), P("rows")))
    compiled = jax.jit(chain(a_residual_that_lives_on)).lower(sharded, weight).compile()
    assert "all-gather" not in compiled.as_text() and "jax_ops_step_linear" in compiled.as_text()
    assert_same(compiled(sharded, weight), a_residual_that_lives_on(x, weight))


@pytest.mark.parametrize("check_vma", [True, False])
def test_the_body_of_a_shard_map_is_merged(check_vma, on_hosts):
    x, cuts, layers = encoder_arguments()
    arguments = np.concatenate([x, x[::-1]]), np.concatenate([cuts, cuts]), layers
    specs = {"in_specs": (P("rows"), P("rows"), P()), "out_specs": P("rows"), "check_vma": check_vma}

    def body(x, *rest):
        return encoder(x, *rest) + x

    chained, plain = (jax.jit(jax.shard_map(f, mesh=host_mesh(AxisType.Auto), **specs)) for f in (chain(body), body))
    assert handlers(chained.lower(*arguments)) == ["chain"]
    assert_same(chained(*arguments), plain(*arguments))
    if "cuda" in extension.PLATFORMS and HAS_GEMM:
        lowered = chained.trace(*arguments).lower(lowering_platforms=("cuda",))
        assert handlers(lowered) == ["attention_schedule", "chain"]
