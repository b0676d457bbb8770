"""One contract for every op, against independent float64 oracles, on the default device."""

import functools
import inspect
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify

import jax_ops
from jax_ops._core import extension
from tests.ops.cases import SPECS
from tests.ops.slices import slices
from tests.ops.spec import is_float

PLATFORM = "cuda" if jax.default_backend() == "gpu" else "cpu"
# XLA may skip the 16-bit roundings between fused steps, which plain jnp in that type makes.
EVERY_ROUNDING = {"xla_allow_excess_precision": False}
WITHOUT_TWIN = {"alibi_slopes", "flax_attention", "optional_arg", "seq_limit_len"}


def table(rows_of):
    rows = [(spec, *row) for spec in SPECS for row in rows_of(spec)]
    return [pytest.param(*row, id="-".join([row[0].name, *row[1:]])) for row in rows]


def transformed(spec):
    return [(case,) for case in spec.transformed or list(spec.cases)[:1]]


def bound(spec, args, implementation):
    """The op as a function from flat arrays to flat results."""
    return lambda *arrays: jax.tree.leaves(args.apply(spec.op, arrays, implementation=implementation))


def fastest(spec, args):
    return bound(spec, args, "kernel" if spec.has_kernel(PLATFORM, args.arrays) else None)


def oracle(spec, args, arrays):
    with np.errstate(all="ignore"):
        results = args.apply(spec.oracle, [x.astype(np.float64) if is_float(x) else x for x in arrays])
    return [np.asarray(result) for result in jax.tree.leaves(results)]


def calls_handler(spec, lowered):
    return re.search(rf"custom_call @{extension.target(spec.handler or spec.name)}(_with_lse)?\b", lowered.as_text())


@np.errstate(invalid="ignore")  # an lse may be -inf on both sides
def assert_close(results, expected, tolerance, plain=None):
    """16-bit results may be off by twice what plain jnp is, or by the rounding of the largest value."""
    for i, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        result, wanted = np.asarray(result), np.asarray(wanted)
        assert result.shape == wanted.shape
        if not is_float(result):
            np.testing.assert_array_equal(result, wanted)
            continue
        wanted = wanted.astype(np.float64)
        largest = lambda x: np.abs(x[np.isfinite(x)]).max(initial=0)
        if result.dtype.itemsize == 1:  # float8: each element is within half a step of a value that was nearly right
            np.testing.assert_allclose(result.astype(np.float64), wanted, rtol=0.07, atol=2**-8 * largest(wanted))
            continue
        allowed = max(tolerance, float(jnp.finfo(result.dtype).eps) / 2) * largest(wanted)
        if plain is not None and any(is_float(x) and x.dtype.itemsize == 2 for x in plain):
            allowed = max(allowed, 2 * largest(np.asarray(plain[i]).astype(np.float64) - wanted))
        np.testing.assert_allclose(result.astype(np.float64), wanted, rtol=0, atol=allowed, err_msg=f"result {i}")


def assert_fair_yardstick(plain, expected, dtype):
    """The errors of plain 16-bit gradients widen a tolerance, so they must be those of a few roundings."""
    assert_close(plain, expected, 4 * float(jnp.finfo(dtype).eps))


@pytest.mark.parametrize("spec, case, dtype", table(lambda s: [(c, t) for c in s.cases for t in s.dtypes]))
def test_equals_oracle(spec, case, dtype):
    args = spec.draw(case, dtype)
    expected = oracle(spec, args, args.arrays)
    twin = bound(spec, args, "reference")
    twin_tolerance = spec.tolerance if dtype == "float32" else 2 * float(jnp.finfo(dtype).eps)
    plain = twin(*args.arrays)
    assert_close(plain, expected, twin_tolerance)

    kernel = jax.jit(bound(spec, args, "kernel"))
    if not spec.has_kernel(PLATFORM, args.arrays):
        with pytest.raises(NotImplementedError, match=spec.name):
            kernel.lower(*args.arrays)
        return assert_close(bound(spec, args, None)(*args.arrays), expected, spec.tolerance, plain)
    lowered = kernel.lower(*args.arrays)
    assert calls_handler(spec, lowered) or not any(x.size for x in expected)
    compiled = lowered.compile()
    results = compiled(*args.arrays)
    assert [x.dtype for x in results] == [x.dtype for x in plain]
    assert_close(results, expected, spec.tolerance, plain)
    assert [np.asarray(x).tobytes() for x in compiled(*args.arrays)] == [np.asarray(x).tobytes() for x in results]


@pytest.mark.parametrize("spec, case", table(transformed))
def test_eager_default_and_lowerings(spec, case):
    args = spec.draw(case, spec.dtypes[0])
    assert_close(bound(spec, args, None)(*args.arrays), oracle(spec, args, args.arrays), spec.tolerance)
    assert "custom_call @jax_ops" not in jax.jit(bound(spec, args, "reference")).lower(*args.arrays).as_text()
    args = spec.draw(case, spec.dtypes[-1])
    if "cuda" in extension.PLATFORMS and spec.has_kernel("cuda", args.arrays):
        traced = jax.jit(bound(spec, args, "kernel")).trace(*args.arrays)
        assert calls_handler(spec, traced.lower(lowering_platforms=("cuda",)))


def mappings(arrays):
    """{name: the positions of the mapped operands}, without repeats."""
    floats = [i for i, x in enumerate(arrays) if is_float(x)]
    choices = {
        "all": list(range(len(arrays))),
        "first": [0],
        "last float": floats[-1:] or [len(arrays) - 1],
        "all but floats": [i for i in range(len(arrays)) if i not in floats],
    }
    distinct = {}
    for name, positions in choices.items():
        if positions and positions not in distinct.values():
            distinct[name] = positions
    return distinct


def mapped_cases(spec):
    return [(case, name) for (case,) in transformed(spec) for name in mappings(spec.draw(case, spec.dtypes[0]).arrays)]


def assert_each_operand_shows(spec, args, steps, chosen):
    """An op that mixed up any two slices of any one mapped operand must miss the expected results."""

    def shows(i, own, other):
        mixed = [*own[:i], other[i], *own[i + 1 :]]
        pairs = zip(oracle(spec, args, mixed), oracle(spec, args, own), strict=True)
        return not all(np.allclose(a, b, rtol=1e-4, atol=1e-4, equal_nan=True) for a, b in pairs)

    for i in chosen:
        is_read = i not in spec.unread and args.arrays[i].size > 0
        for one, another in itertools.combinations(steps, 2):
            assert (shows(i, one, another) or shows(i, another, one)) == is_read, f"operand {i}"


@pytest.mark.parametrize("spec, case, mapped", table(mapped_cases))
def test_vmap_equals_loop(spec, case, mapped):
    args = spec.draw(case, spec.dtypes[0])
    chosen = mappings(args.arrays)[mapped]
    steps = slices(args.arrays, chosen)
    assert_each_operand_shows(spec, args, steps, chosen)
    axes = [min(1, x.ndim) if i in chosen else None for i, x in enumerate(args.arrays)]
    stacked = [xs[0] if axis is None else np.stack(xs, axis) for *xs, axis in zip(*steps, axes, strict=True)]
    expected = [np.stack(xs) for xs in zip(*(oracle(spec, args, step) for step in steps), strict=True)]

    function = jax.vmap(fastest(spec, args), axes)
    assert_close(jax.jit(function)(*stacked), expected, spec.tolerance)
    if mapped == "all":
        nothing = [x.take([], axis) for x, axis in zip(stacked, axes, strict=True)]
        assert [x.shape for x in jax.jit(function)(*nothing)] == [(0, *x.shape[1:]) for x in expected]


class Differentiable:
    """A case as a function from its float operands to its float results."""

    def __init__(self, spec, case, dtype):
        self.spec, self.args = spec, spec.draw(case, dtype)
        self.primals = [x for x in self.args.arrays if is_float(x)]
        self.rng = np.random.default_rng(0)

    def of_floats(self, function):
        def call(*floats):
            floats = iter(floats)
            results = function(*(next(floats) if is_float(x) else x for x in self.args.arrays))
            return [x for x in results if is_float(x)]

        return call

    def random_like(self, arrays):
        return [self.rng.standard_normal(x.shape).astype(x.dtype) for x in arrays]

    @np.errstate(invalid="ignore")
    def oracle_jvp(self, tangents, step=1e-6):
        function = self.of_floats(lambda *arrays: oracle(self.spec, self.args, arrays))
        moved = lambda by: function(
            *(x.astype(np.float64) + by * t for x, t in zip(self.primals, tangents, strict=True))
        )
        return [(a - b) / (2 * step) for a, b in zip(moved(np.float64(step)), moved(np.float64(-step)), strict=True)]

    def assert_gradients(self, gradients, tangents, cotangents):
        """Each gradient, along its tangent, against the oracle's finite difference."""
        for i, gradient in enumerate(map(np.asarray, gradients)):
            assert not gradient[np.isnan(self.primals[i])].any(), f"gradient {i} is not zero in the padding"
            along = self.oracle_jvp([t * (i == j) for j, t in enumerate(tangents)])
            expected = sum(np.nansum(c * d) for c, d in zip(cotangents, along, strict=True))
            terms = gradient.astype(np.float64) * tangents[i]
            assert terms.sum() == pytest.approx(expected, abs=1e-4 * np.linalg.norm(terms) + 1e-6), f"gradient {i}"

    def gradients(self, function, primals, cotangents):
        pull_back = lambda primals, cotangents: jax.vjp(self.of_floats(function), *primals)[1](cotangents)
        return jax.jit(pull_back).lower(primals, cotangents), (primals, cotangents)


def takes_floats(spec):
    if spec.rounds:
        return []
    return [row for row in transformed(spec) if any(map(is_float, spec.draw(*row, "float32").arrays))]


@pytest.mark.parametrize("spec, case", table(takes_floats))
def test_jvp_and_grad_equal_finite_differences(spec, case):
    problem = Differentiable(spec, case, "float32")
    function, tangents = fastest(spec, problem.args), problem.random_like(problem.primals)
    results, pushed = jax.jit(functools.partial(jax.jvp, problem.of_floats(function)))(problem.primals, tangents)
    # Where padding is passed through as NaN, the oracle has no derivative to compare with.
    pushed = [np.where(np.isfinite(x), t, np.nan) for x, t in zip(results, pushed, strict=True)]
    assert_close(pushed, problem.oracle_jvp(tangents), 1e-4)

    cotangents = [np.where(np.isfinite(x), c, 0) for x, c in zip(results, problem.random_like(results), strict=True)]
    lowered, operands = problem.gradients(function, problem.primals, cotangents)
    problem.assert_gradients(lowered.compile()(*operands), tangents, cotangents)


@pytest.mark.parametrize("spec, case, dtype", table(lambda s: [(c, t) for c in s.backward for t in s.dtypes]))
def test_backward_kernel_equals_float32_twin(spec, case, dtype):
    problem = Differentiable(spec, case, dtype)
    twin = bound(spec, problem.args, "reference")
    cotangents = problem.random_like(jax.eval_shape(problem.of_floats(twin), *problem.primals))
    widen = lambda arrays: [x.astype(np.float32) for x in arrays]
    # Left to itself, XLA on a GPU skips the twin's roundings, and it would be plain 16-bit jnp no longer.
    run = lambda lowered, operands: lowered.compile(EVERY_ROUNDING)(*operands)
    expected = run(*problem.gradients(twin, widen(problem.primals), widen(cotangents)))
    if dtype == "float32":
        plain = expected
        problem.assert_gradients(expected, problem.random_like(problem.primals), cotangents)
    else:
        plain = run(*problem.gradients(twin, problem.primals, cotangents))
        assert_fair_yardstick(plain, expected, dtype)
    lowered, operands = problem.gradients(bound(spec, problem.args, "kernel"), problem.primals, cotangents)
    assert re.search(r"custom_call @jax_ops_\w+_backward", lowered.as_text())
    assert_close(run(lowered, operands), expected, 10 * spec.tolerance, plain)


@pytest.mark.parametrize("spec, message", table(lambda s: [(m,) for m in s.wrong_values]))
def test_wrong_value(spec, message):
    args = spec.draw(message, spec.dtypes[-1])
    function = fastest(spec, args)
    with pytest.raises(ValueError, match=f"{spec.name}: .*{message}"):
        function(*args.arrays)
    # The kernel runs on the wrong values here, which is what the sanitizer watches.
    error, _ = jax.block_until_ready(jax.jit(checkify.checkify(function))(*args.arrays))
    assert re.search(message, error.get())


@pytest.mark.parametrize("spec, message", table(lambda s: [(m,) for m in s.wrong_types]))
def test_wrong_shape_or_type(spec, message):
    args = spec.draw(message, "bfloat16")
    for implementation in (None, "reference"):
        with pytest.raises((TypeError, ValueError), match=f"{spec.name}: .*{message}"):
            jax.eval_shape(bound(spec, args, implementation), *args.arrays)


def exported_ops():
    functions = {name: getattr(jax_ops, name) for name in jax_ops.__all__ if not name.startswith("ref_")}
    return [name for name, f in functions.items() if inspect.isfunction(f) and f.__module__.startswith("jax_ops.ops")]


@pytest.mark.parametrize("name", exported_ops())
def test_exported_op_has_twin_cases_and_docstring(name):
    op = getattr(jax_ops, name)
    assert op.__doc__
    if name not in WITHOUT_TWIN:
        assert f"ref_{name}" in jax_ops.__all__
        twin_parameters = inspect.signature(getattr(jax_ops, f"ref_{name}")).parameters
        assert [*twin_parameters, "implementation"] == list(inspect.signature(op).parameters)
        assert any(spec.op is op and spec.cases for spec in SPECS)
