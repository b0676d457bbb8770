"""Every tile of the Hopper GEMM with every epilogue, at sizes just off its own."""

import jax
import pytest

from jax_ops import _extension
from jax_ops._core import gpus
from tests.ops import test_contract as contract
from tests.ops.cases import SPECS, float8, linear
from tests.ops.spec import Draw

pytestmark = pytest.mark.gpu

# Each makes a case of some rows and columns, and has the step by which the columns can change.
EPILOGUES = {
    "gelu": ("linear", 8, lambda m, n: linear.plain(m, n=n, k=72, activation="gelu")),
    "gated": ("linear", 8, lambda m, n: linear.plain(m, n=2 * n, k=56, activation="swiglu")),
    "residual": ("bert_linear_residual", 8, lambda m, n: linear.residual(m, n=n, k=584)),
    "post-norm": ("linear_add_norm", 8, lambda m, n: linear.normalised(m, n=n, k=72, shift=4)),
    "pre-norm": ("linear_add_and_norm", 8, lambda m, n: linear.summed(m, n=n, k=56, kind="rms")),
    "float8": ("float8_linear", 16, lambda m, n: float8.projected(m, n=n, k=1168)),
    "float8 gelu": ("float8_linear_activate", 16, lambda m, n: float8.activated(m, n=n, k=144, activation="gelu")),
    "float8 gated": (
        "float8_linear_activate",
        16,
        lambda m, n: float8.activated(m, n=2 * n, k=112, activation="geglu"),
    ),
    "float8 post-norm": ("float8_linear_add_norm", 16, lambda m, n: float8.merged(m, n=n, k=144, form="post")),
    "float8 pre-norm": ("float8_linear_add_norm", 16, lambda m, n: float8.merged(m, n=n, k=112, form="layer")),
}
# Rows, and columns to be moved by a step. Between them, a norm's cluster has every size up to 8.
SIZES = [(63, 128, -1), (65, 192, 1), (127, 384, -1), (129, 384, 1), (255, 576, 1), (257, 768, 1), (1, 1152, -1)]
SIZES += [(130, 1152, 1), (64, 1536, 0), (6401, 1024, -1)]


@pytest.mark.parametrize("rows, columns, steps", SIZES)
@pytest.mark.parametrize("epilogue", EPILOGUES)
def test_each_tile_equals_the_oracle(epilogue, rows, columns, steps):
    name, step, make_case = EPILOGUES[epilogue]
    check_each_tile(
        name, make_case(rows, columns + steps * step), 3 if "gated" in epilogue or "norm" in epilogue else 4
    )


@pytest.mark.parametrize("activation, tiles", [(None, 4), ("swiglu", 3)])
def test_weights_that_outgrow_the_cache_go_in_panels(activation, tiles):
    check_each_tile("linear", linear.plain(515, n=6160, k=1368, activation=activation), tiles)


def check_each_tile(name, case, tiles):
    if gpus.common().capability != gpus.HOPPER:
        pytest.skip("needs a Hopper GPU")
    spec, args = next(spec for spec in SPECS if spec.name == name), case(Draw("bfloat16", name))
    expected = contract.oracle(spec, args, args.arrays)
    # Without a CUDA graph, each call reaches the handler.
    lowered = jax.jit(contract.bound(spec, args, "kernel")).lower(*args.arrays)
    kernel = lowered.compile({"xla_gpu_enable_command_buffer": ""})
    try:
        for tile in range(tiles):
            _extension.force_tile(tile)
            contract.assert_close(kernel(*args.arrays), expected, 2**-8 + spec.tolerance)
    finally:
        _extension.force_tile(-1)
