"""Every real layer, cut down, with its own input channels, filter, padding and history."""

import pytest

import voxconv
from helpers import Arrays, assert_exact, specs
from voxconv._backends import load_backend
from voxconv._tools.layers import layers

MAX_FILTERS = 2 * 256 + 8  # Two of the widest tiles, and a partial one.


def reduced_shape(layer):
    """About 2x3x3 outputs; fewer for the widest layers, whose weights alone are large."""
    outputs = (2, 3, 3) if layer.input[1] * layer.out_channels < 2**19 else (1, 2, 2)
    axes = zip(layer.input[2:], outputs, layer.stride, layer.kernel, layer.padding, strict=True)
    extents = [
        min(full, (count - 1) * stride + filter - sum(padding))
        for full, count, stride, filter, padding in axes
    ]
    return (min(layer.input[0], 2), layer.input[1], *extents)


@pytest.mark.parametrize("name", layers())
def test_a_real_layer_is_exact_with_the_kernel_of_its_full_size(backend, name):
    layer = layers()[name]
    full_size = voxconv.plan(**layer.arguments(layer.input, specs()), backend=backend)
    layer = layer._replace(out_channels=min(layer.out_channels, MAX_FILTERS))
    arguments = layer.arguments(reduced_shape(layer), Arrays())
    assert_exact(backend, **arguments, kernel=load_backend(backend).kernel_of(full_size.kernel))
