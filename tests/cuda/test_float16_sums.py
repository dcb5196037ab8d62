"""accumulate="float16": who gets it, and how far it may be off."""

import numpy as np
import pytest

import voxconv
from helpers import Arrays, assert_same, rounded_reference, run_command, specs
from voxconv._backends.cuda.table import KERNELS
from voxconv._tools.layers import layers

SUMS = [name for name, kernel in KERNELS.items() if kernel.input == "float16sums"]
HALF = {"accumulate": "float16"}


def widest_vae_layer():
    vaes = [
        each for name, each in layers().items() if name.startswith(("wan", "hun", "cog", "ltx"))
    ]
    return max(vaes, key=lambda layer: layer.input[1] * np.prod(layer.kernel))


@pytest.mark.parametrize("data", ["normal", "after silu", "all positive"])
def test_the_widest_vae_layer_is_within_2e_3(data, gpu_backend):
    """The error of one output does not depend on how many others there are."""
    layer, make = widest_vae_layer(), Arrays(real=True)
    channels = layer.input[1]
    assert channels * np.prod(layer.kernel) >= 27 * 1024
    x, weight = make(1, channels, 3, 6, 6), make(16, channels, 3, 3, 3) / np.float16(128)
    if data != "normal":
        x = np.abs(x) if data == "all positive" else x / (1 + np.exp(-x))
        weight = np.abs(weight) if data == "all positive" else weight
    result = voxconv.conv3d(x, weight, backend=gpu_backend, kernel=SUMS[-1], **HALF)
    exact = voxconv.reference.conv3d(x, weight)
    assert np.linalg.norm(result - exact) < 2e-3 * np.linalg.norm(exact)
    assert voxconv.check(result, x, weight, **HALF)


@pytest.mark.parametrize("kernel", SUMS)
def test_only_128_products_are_summed_in_float16_at_a_time(kernel, gpu_backend):
    x, weight = np.full((1, 512, 1, 1, 1), 16, "f2"), np.full((8, 512, 1, 1, 1), 31, "f2")
    how = {"backend": gpu_backend, "kernel": kernel, "out_dtype": "float32", **HALF}
    assert (voxconv.conv3d(x, weight, **how) == 512 * 16 * 31).all()
    assert np.isinf(voxconv.conv3d(x, weight + np.float16(1), **how)).all()


def test_check_takes_the_rounding_only_when_told_and_still_sees_a_lost_channel(gpu_backend):
    make = Arrays(real=True)
    x, weight = make(1, 64, 3, 6, 6), make(16, 64, 2, 2, 2)
    how = {"backend": gpu_backend, "kernel": SUMS[-1], "out_dtype": "float32", **HALF}
    result = voxconv.conv3d(x, weight, **how)
    assert voxconv.check(result, x, weight, **HALF)
    assert not voxconv.check(result, x, weight)
    x[:, 0] = 0
    assert not voxconv.check(result, x, weight, **HALF)


@pytest.mark.parametrize(
    ("device", "gains"), [("rtx4090", True), ("rtx5090", True), ("l40s", False), ("b200", False)]
)
def test_the_planner_takes_them_where_they_are_faster_and_only_when_asked(device, gains):
    layer = widest_vae_layer()
    arguments = layer.arguments(layer.input, specs())
    assert (voxconv.plan(**arguments, device=device, **HALF).kernel in SUMS) == gains
    assert not set(SUMS) & set(voxconv.plan(**arguments, device=device).candidates)
    with pytest.raises(ValueError, match='float16 sums need accumulate="float16"'):
        voxconv.plan(**arguments, device=device, kernel=SUMS[0])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_other_back_ends_and_dtypes_keep_float32_sums(backend, dtype):
    make = Arrays(dtype, real=True)
    arrays = make(1, 32, 2, 3, 4), make(32, 32, 2, 2, 2)
    candidates = [voxconv.plan(*arrays, backend=backend, **how).candidates for how in ({}, HALF)]
    gains_kernels = dtype == "float16" and backend in ("cuda", "emulator")
    assert (candidates[0] != candidates[1]) == gains_kernels
    if not gains_kernels:
        assert_same(*(voxconv.conv3d(*arrays, backend=backend, **how) for how in ({}, HALF)))


def test_prepared_and_transposed_convolutions_take_it(gpu_backend):
    make, how = Arrays(), {"backend": gpu_backend, "kernel": SUMS[0], **HALF}
    x, weight = make(1, 16, 2, 3, 4), make(16, 16, 2, 2, 2)
    assert_same(voxconv.prepare(weight, **how)(x), rounded_reference(x, weight))
    expected = rounded_reference(x, weight, stride=2, transposed=True)
    assert_same(voxconv.conv_transpose3d(x, weight, stride=2, **how), expected)


@pytest.mark.needs("emulator")
def test_an_exported_program_keeps_it():
    torch = pytest.importorskip("torch")

    class Layer(torch.nn.Module):
        def forward(self, x, weight):
            return voxconv.conv3d(x, weight, backend="emulator", kernel=SUMS[0], **HALF)

    arrays = torch.randn(1, 16, 2, 3, 4).half(), torch.randn(8, 16, 2, 2, 2).half()
    assert torch.equal(torch.export.export(Layer(), arrays).module()(*arrays), Layer()(*arrays))


def test_the_commands_take_it_and_refuse_another_word():
    command = "plan", widest_vae_layer().name, "--device=rtx4090", "--dtype=float16", "--json"
    plain, halved = (run_command(*command, *more).json for more in ((), ["--accumulate=FLOAT16"]))
    assert halved["kernel"] in SUMS
    assert halved["peaks"]["matrix_ops"] == 2 * plain["peaks"]["matrix_ops"]
    refused = run_command(*command, "--accumulate=half")
    assert (refused.status, "accumulate must be one of" in refused.err) == (2, True)
