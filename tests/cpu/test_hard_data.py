"""Winograd on data that it is bad at: spikes, fill values, subnormals, infinities and NaN."""

import itertools

import numpy as np
import pytest

import voxconv
from helpers import Arrays, assert_close, assert_same, kernels_for, mathematics, run_command
from voxconv._backends.cpu.backend import instruction_sets

pytestmark = pytest.mark.needs("cpu")


def winograd_kernels(*arrays, **options):
    names = voxconv.plan(*arrays, **options).candidates
    own = [name for name in names if name.endswith(f"_{instruction_sets()[0].name}")]
    found = [
        name
        for name in dict.fromkeys(own + kernels_for("cpu", *arrays, **options))
        if "winograd" in name
    ]
    assert len(found) >= 7
    return found


def identity(channels, taps=3):
    weight = np.zeros((channels, channels, taps, taps, taps), np.float32)
    weight[:, :, taps // 2, taps // 2, taps // 2] = np.eye(channels)
    return weight


@pytest.mark.parametrize(
    ("channels", "taps", "options"),
    [
        (32, 3, {}),
        (300, 3, {}),
        (5, 3, {"stride": 2}),
        (8, 3, {"upsample": 2}),
        (16, 5, {}),
        (20, 3, {"fast_math": True}),
    ],
    ids=str,
)
def test_a_spike_does_not_reach_its_neighbours(channels, taps, options):
    x, weight = np.ones((2, channels, 6, 6, 7), np.float32), identity(channels, taps)
    x[0, 0, 4, 4, 4], x[1, -1, 1, 0, 3] = 1e8, -3e12
    options = {"padding": taps // 2, **options}
    expected = voxconv.reference.conv3d(x, weight, **mathematics(options))
    for kernel in winograd_kernels(x, weight, **options):
        result = voxconv.conv3d(x, weight, kernel=kernel, **options)
        np.testing.assert_allclose(
            result, expected, 1e-4 * ("fast_math" in options), 0, err_msg=kernel
        )


@pytest.mark.parametrize("filled", [slice(0, 2), slice(3, 4), slice(5, 8)], ids=str)
def test_a_fill_value_under_zero_taps_does_no_harm(filled):
    make = Arrays("float32", real=True)
    x, weight = make(1, 32, 8, 6, 6), make(16, 32, 3, 3, 3) / 16
    weight[:, :, ::2], x[:, :, filled] = 0, 9.97e36
    clean = np.ones(8, bool)
    clean[filled] = False
    expected = voxconv.reference.conv3d(x, weight, padding=1)[:, :, clean]
    for kernel in winograd_kernels(x, weight, padding=1):
        result = voxconv.conv3d(x, weight, padding=1, kernel=kernel)[:, :, clean]
        assert np.abs(result - expected).max() < 1e-5, kernel


@pytest.mark.parametrize("fast_math", [False, True])
@pytest.mark.parametrize("order", ["last", "contiguous"])
def test_subnormal_weights_keep_their_digits(fast_math, order):
    make = Arrays("float32", order, real=True)
    x, weight = make(1, 16, 4, 6, 6) * np.float32(1e30), make(64, 16, 3, 3, 3) * np.float32(1e-41)
    for kernel in winograd_kernels(x, weight, fast_math=fast_math):
        assert_close("cpu", x, weight, kernel=kernel, fast_math=fast_math)


def test_ordinary_data_and_outputs_far_from_a_spike_keep_winograds_bits():
    make = Arrays("float32", real=True)
    x, weight = np.maximum(make(1, 32, 6, 8, 9), 0), make(16, 32, 3, 3, 3)
    isa = instruction_sets()[0].name
    fast, direct = (
        voxconv.conv3d(x, weight, kernel=f"{name}_{isa}")
        for name in ("winograd_2x2x2", "implicit_gemm")
    )
    assert (fast != direct).any(axis=1).all()
    x[0, 3, 0, 0, 0], x[0, 5, -1, -1, -1] = 1e9, np.nan
    changed = voxconv.conv3d(x, weight, kernel=f"winograd_2x2x2_{isa}") != fast
    assert np.argwhere(changed.any(axis=1)).tolist() == [[0, 0, 0, 0], [0, 3, 5, 6]]


def test_without_winograd_true_zeros_are_zero():
    generator = np.random.default_rng(0)
    x, weight = (
        generator.random(shape, np.float32) * (generator.random(shape) < 0.02)
        for shape in ((1, 32, 8, 16, 16), (32, 32, 3, 3, 3))
    )
    is_zero = voxconv.reference.conv3d(x, weight) == 0
    assert voxconv.conv3d(x, weight)[is_zero].any()
    assert not voxconv.check(voxconv.conv3d(x, weight), x, weight, winograd=False)
    for result in (
        voxconv.conv3d(x, weight, winograd=False, fast_math=True),
        voxconv.prepare(weight, winograd=False, tune=True)(x),
    ):
        assert ((result == 0) == is_zero).all()
        assert voxconv.check(result, x, weight, winograd=False)


def test_winograd_is_ruled_out_wherever_it_could_be_asked_for():
    torch = pytest.importorskip("torch")
    from voxconv.torch import accelerate, report

    x, layer = torch.randn(1, 32, 8, 16, 16), torch.nn.Conv3d(32, 32, 3).requires_grad_(False)
    with pytest.raises(ValueError, match="winograd=False rules it out"):
        voxconv.conv3d(x, layer.weight, winograd=False, kernel="winograd_2x2x2_portable")
    with pytest.raises(ValueError, match="winograd=False rules it out"):
        voxconv.conv_transpose3d(x, layer.weight, winograd=False, kernel="winograd_2x2x2_portable")
    with pytest.raises(ValueError, match="winograd=False rules it out"), torch.autocast("cpu"):
        voxconv.conv3d(x, layer.weight, winograd=False, kernel="winograd_2x2x2_portable")
    for allowed in (True, False):
        accelerate(layer, winograd=allowed)(x)
        assert ("winograd" in report(layer)) == allowed
        planned = run_command(
            "plan", "dynunet_conv32", "--json", *["--no-winograd"] * (not allowed)
        )
        assert any("winograd" in name for name in planned.json["candidates"]) == allowed


@pytest.mark.parametrize("fast_math", [False, True])
@pytest.mark.parametrize("channels", [1, 4, 256])
def test_winograd_is_within_the_tolerance_on_spikes_and_sparse_filters(channels, fast_math):
    make = Arrays("float32", real=True)
    input, weight = make(1, channels, 8, 8, 8), make(8, channels, 3, 3, 3)
    input[:, :, 5:] = 0
    input[0, 0, 2, 3, 4], input[0, -1, 4, 6, 1] = 1e7, -3e5
    sparse = weight * (make.generator.random(weight.shape) < 0.1)
    names = voxconv.plan(input, weight, padding=1, fast_math=fast_math).candidates
    kernels = [name for name in names if name.endswith(instruction_sets()[0].name)]
    assert sum(name.startswith("winograd") for name in kernels) == (26 if fast_math else 7)
    for kernel, filters in itertools.product(kernels, (weight, sparse)):
        assert_close("cpu", input, filters, padding=1, kernel=kernel, fast_math=fast_math)


@pytest.mark.parametrize("fast_math", [False, True])
@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize("stride", [1, 2])
def test_winograd_is_non_finite_only_where_the_reference_is(fast_math, activation, stride):
    make = Arrays("float32", real=True)
    input, weight = make(1, 20, 7, 12, 13), make(12, 20, 3, 3, 3) / 64
    input[0, 1, 0, 0, 0], input[0, 19, 3, 5, 6], input[0, 7, 6, 11, 12] = np.nan, np.inf, -np.inf
    input[0, 2, 1, 9, 1:4] = 3e38, 3e38, -3e38  # Their sums overflow, but no product does.
    options = {"padding": 1, "stride": stride, "activation": activation}
    finite = np.isfinite(voxconv.reference.conv3d(input, weight, **options))
    for kernel in kernels_for("cpu", input, weight, fast_math=fast_math, **options):
        result = assert_close("cpu", input, weight, kernel=kernel, fast_math=fast_math, **options)
        np.testing.assert_array_equal(np.isfinite(result), finite, kernel)


@pytest.mark.parametrize("fast_math", [False, True])
def test_redone_outputs_do_not_depend_on_the_number_of_threads(fast_math, monkeypatch):
    make = Arrays("float32", real=True)
    input, weight = make(1, 32, 8, 20, 20), make(64, 32, 3, 3, 3)
    input[0, 0, 4, 9, 9], input[0, 1, 2, 3, 10], input[0, 2, 7, 15, 4] = np.inf, 1e9, np.nan
    input[0, :, 5, 12:14] *= 1e-6
    results = []
    for threads in (1, 3, 16):
        monkeypatch.setattr("voxconv._backends.cpu.threads.chosen", threads)
        results.append(voxconv.conv3d(input, weight, activation="relu", fast_math=fast_math))
        assert_same(results[-1], results[0])
