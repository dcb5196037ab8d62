"""The reference against PyTorch in float64, over every argument."""

import itertools

import numpy as np
import pytest

from voxconv import reference

generator = np.random.default_rng(0)
normal = generator.standard_normal


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def assert_agrees(actual, expected):
    assert actual.dtype == np.float64
    np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-12, atol=1e-12, strict=True)


def padded(torch, x, sides, modes):
    for axis, (pair, mode) in enumerate(zip(sides, modes, strict=True)):
        widths = [0] * 6
        widths[4 - 2 * axis : 6 - 2 * axis] = pair
        x = torch.nn.functional.pad(x, widths, "constant" if mode == "zeros" else mode)
    return x


@pytest.mark.parametrize("stride", [1, (2, 1, 3)], ids=str)
@pytest.mark.parametrize("padding", [0, 2, (1, 0, 2), "valid"], ids=str)
@pytest.mark.parametrize("dilation", [1, (1, 3, 2)], ids=str)
@pytest.mark.parametrize("groups", [1, 2, 6])
def test_pytorchs_own_arguments(torch, stride, padding, dilation, groups):
    arrays = normal((2, 6, 5, 7, 8)), normal((12, 6 // groups, 3, 2, 4)), normal(12)
    options = stride, padding, dilation, groups
    expected = torch.conv3d(*map(torch.from_numpy, arrays), *options)
    assert_agrees(reference.conv3d(*arrays, *options), expected)
    assert_agrees(reference.conv3d(arrays[0][1], *arrays[1:], *options), expected[1])


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("dilation", [1, (3, 2, 1)], ids=str)
def test_same_puts_an_odd_frame_at_the_far_end(torch, dilation):
    arrays = normal((1, 2, 5, 6, 7)), normal((3, 2, 2, 3, 4))
    options = {"padding": "same", "dilation": dilation}
    expected = torch.conv3d(*map(torch.from_numpy, arrays), **options)
    assert_agrees(reference.conv3d(*arrays, **options), expected)


@pytest.mark.parametrize(
    "modes", list(itertools.permutations(["zeros", "replicate", "reflect", "circular"], 3)), ids=str
)
def test_uneven_padding_in_a_mode_for_each_axis(torch, modes):
    x, w, sides = normal((1, 2, 4, 5, 6)), normal((3, 2, 2, 3, 2)), ((3, 1), (0, 2), (2, 4))
    expected = torch.conv3d(padded(torch, torch.from_numpy(x), sides, modes), torch.from_numpy(w))
    assert_agrees(reference.conv3d(x, w, padding=sides, padding_mode=modes), expected)


@pytest.mark.parametrize("frames", [0, 1, 4, 6])
@pytest.mark.parametrize("mode", ["zeros", "replicate"])
@pytest.mark.parametrize("stride", [1, 2])
def test_causal_padding_and_history(torch, frames, mode, stride):
    x, history, w = normal((2, 2, 3, 5, 6)), normal((2, 2, frames, 5, 6)), normal((3, 2, 3, 2, 3))
    joined = torch.from_numpy(np.concatenate([history[:, :, max(frames - 4, 0) :], x], axis=2))
    sides = ((max(4 - frames, 0), 0), (0, 1), (1, 1))
    options = {"stride": stride, "dilation": (2, 1, 1)}
    expected = torch.conv3d(
        padded(torch, joined, sides, [mode] * 3), torch.from_numpy(w), **options
    )
    actual = reference.conv3d(x, w, padding="causal", padding_mode=mode, history=history, **options)
    assert_agrees(actual, expected)


@pytest.mark.parametrize(
    ("activation", "name", "keywords"),
    [
        ("relu", "relu", {}),
        ("leaky_relu", "leaky_relu", {}),
        (("leaky_relu", 0.3), "leaky_relu", {"negative_slope": 0.3}),
        ("silu", "silu", {}),
        ("gelu", "gelu", {}),
        ("gelu_tanh", "gelu", {"approximate": "tanh"}),
    ],
)
@pytest.mark.parametrize("layout", ["NCDHW", "NDHWC"])
def test_alpha_bias_residual_and_activation(torch, activation, name, keywords, layout):
    x, w, residual = normal((2, 2, 3, 4, 5)), normal((6, 2, 2, 1, 2)), normal((2, 6, 2, 4, 4))
    bias = normal(6)
    expected = -0.3 * torch.conv3d(torch.from_numpy(x), torch.from_numpy(w))
    expected += torch.from_numpy(bias[:, None, None, None] + residual)
    expected = getattr(torch.nn.functional, name)(expected, **keywords)
    if layout == "NDHWC":
        x, w, residual = (np.moveaxis(array, 1, -1) for array in (x, w, residual))
        expected = expected.movedim(1, -1)
    options = {"alpha": -0.3, "residual": residual, "activation": activation, "layout": layout}
    assert_agrees(reference.conv3d(x, w, bias, **options), expected)


def test_a_known_value():
    ramp = np.arange(8).reshape(1, 1, 1, 1, 8)
    taps = np.array([1, 10, 100]).reshape(1, 1, 1, 1, 3)
    assert reference.conv3d(ramp, taps, dilation=2).ravel().tolist() == [420, 531, 642, 753]


def test_an_empty_batch_keeps_its_shape():
    result = reference.conv3d(normal((0, 2, 3, 3, 3)), normal((4, 2, 2, 2, 2)), padding=1)
    assert result.shape == (0, 4, 4, 4, 4)
