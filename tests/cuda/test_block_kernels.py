"""The kernels around a convolution: what they move and multiply, and in any order of blocks."""

import re

import numpy as np
import pytest

import voxconv
from emulator.planting import planted, without_nth
from helpers import DTYPES, Arrays, assert_exact, assert_norm_close, assert_same, counted, specs
from voxconv._backends.cuda.emulator import emulating
from voxconv._backends.cuda.table import KERNELS
from voxconv._tools.layers import layers

pytestmark = pytest.mark.needs("emulator")

ORDERS = ("last", "contiguous")
KINDS = [{"kind": "l2"}, {"kind": "layer"}, {"kind": "group", "groups": 8}, {"kind": "instance"}]
TILE = "fused_f16_64x64x32"


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("out_order", ORDERS)
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_a_norm_reads_its_input_twice_and_writes_once_in_16_byte_accesses(
    dtype, order, out_order, kind
):
    make = Arrays(dtype, order, real=True)
    input, scale = make(1, 32, 2, 32, 64), make(32)
    out = Arrays(dtype, out_order)(input.shape)

    def run():
        voxconv.norm(input, scale=scale, shift=scale, **kind, out=out, backend="emulator")

    # The rest is coefficients and partial moments.
    counts = counted(run)
    assert 2 <= counts["global_bytes_read"] / input.nbytes < 2.05
    assert 1 <= counts["global_bytes_written"] / input.nbytes < 1.01
    # Without its 16-byte loads and stores, hardly a byte moves.
    wide = r"(@!?%p\d+ )?(ld|st)\.global(\.wb)?\.(v4\.[ubf]32|v2\.[ub]64)[^;]*;"
    with planted(lambda ptx: re.sub(wide, "", ptx)):
        narrow = counted(run)
    assert narrow["global_bytes_read"] + narrow["global_bytes_written"] < 0.05 * input.nbytes


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("order", ORDERS)
def test_a_norm_has_the_same_bits_with_blocks_and_warps_reversed(order, kind):
    make = Arrays("float32", order, real=True)
    arrays = {"input": make(2, 136, 2, 9, 130), "scale": make(136), "shift": make(2, 136)}
    forward = assert_norm_close("emulator", **arrays, **kind)
    with emulating(reverse_order=True):
        assert_same(voxconv.norm(**arrays, **kind, backend="emulator"), forward)


@pytest.mark.parametrize("nth", [0, 1])
def test_a_norm_needs_each_of_its_barriers(nth):
    input = Arrays("float32", real=True)(1, 264, 1, 1, 130)
    edit = without_nth(r"bar\.sync\s+0;", nth)
    with planted(edit), pytest.raises(voxconv.KernelError, match="barrier"):
        voxconv.norm(input, "rms", backend="emulator")


def issued(*arrays, **options):
    return counted(lambda: assert_exact("emulator", *arrays, kernel=TILE, **options))[
        "tensor_multiply_adds"
    ]


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("filter", "options"),
    [(2, {}), (3, {"padding": 1, "output_padding": 1}), (1, {"output_padding": 1})],
    ids=["2 taps", "3 taps", "1 tap"],
)
def test_a_transposed_convolution_multiplies_each_input_by_each_tap_once(filter, options, order):
    make = Arrays(order=order)
    input, weight = make(1, 32, 4, 4, 4), make(32, 64, filter, filter, filter)
    assert issued(input, weight, stride=2, transposed=True, **options) == 64 * weight.size


@pytest.mark.parametrize("order", ORDERS)
def test_doubling_leaves_8_taps_of_27(order):
    make = Arrays(order=order)
    input, weight = make(1, 32, 4, 4, 4), make(64, 32, 3, 3, 3)
    assert issued(input, weight, padding=1, upsample=2) == 8**3 * 64 * 32 * 8


@pytest.mark.parametrize("name", [n for n, layer in layers("blocks").items() if layer.out_channels])
@pytest.mark.parametrize("order", ORDERS)
def test_real_blocks_run_on_tensor_cores_and_gather_no_input(name, order):
    layer = layers("blocks")[name]
    plan = voxconv.plan(**layer.arguments(layer.input, specs("bfloat16", order)), device="h100")
    recipes = [step.work for step in plan._steps if hasattr(step.work, "kernel")]
    assert len(recipes) == np.prod(layer.stride if layer.transposed else layer.upsample)
    assert KERNELS[plan.kernel.partition("_splitk")[0]].family.uses_tensor_cores
    assert all(r.kernel.family.uses_tensor_cores and not r.packing.input for r in recipes)
