"""What the CPU takes into its window and its phases, and what that leaves unwritten."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import voxconv
from helpers import (
    Arrays,
    assert_close,
    assert_exact,
    assert_exact_in_each_family,
    assert_same,
    convolve,
    rounded_reference,
    specs,
)
from voxconv._tools.layers import layers

pytestmark = pytest.mark.needs("cpu")

ORDERS = ("last", "contiguous")


def temporary_bytes(plan):
    return sum(tensor.nbytes for tensor in plan._temporaries.values())


@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu", "silu"])
def test_only_a_dear_activation_writes_a_normalised_tensor(activation):
    make = specs("float32")
    x = make(1, 32, 16, 64, 64)
    input = x, voxconv.Normed(x, "instance", make(32), make(32), activation=activation)
    plan = voxconv.plan(input, make(32, 64, 3, 3, 3), padding=1, upsample=2)
    tensor = 4 * np.prod(x.shape) if activation == "silu" else 0
    assert temporary_bytes(plan) == 2 * 32 * 4 + tensor
    assert (f"writing {tensor:,} bytes" in str(plan)) == bool(tensor)
    assert len(plan.steps) == 2 + bool(tensor)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", ["rms", "layer", "instance"])
def test_norms_and_joins_across_blocks_of_channels_and_tiles(kind, order):
    make = Arrays("float32", order, real=True)
    normed = voxconv.Normed(
        make(2, 300, 3, 12, 20), kind, make(2, 100, 1, 3, 5), make(300), activation="relu"
    )
    input, weight = (make(2, 13, 3, 12, 20), normed), make(20, 313, 3, 3, 3)
    history = make(2, 313, 1, 12, 20)
    assert_close("cpu", input, weight, padding="causal", padding_mode="replicate", history=history)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("input", "weight", "options"),
    [
        ((2, 40, 5, 18, 37), (40, 24, 2, 2, 2), {"stride": 2, "transposed": True}),
        ((1, 300, 3, 9, 21), (300, 70, 3, 3, 3), {"stride": 2, "padding": 1, "transposed": True}),
        ((1, 70, 4, 20, 31), (70, 1, 4, 4, 4), {"stride": 2, "groups": 70, "transposed": True}),
        ((1, 64, 3, 30, 33), (64, 3, 1, 4, 4), {"stride": (1, 4, 4), "transposed": True}),
        ((1, 16, 3, 4, 5), (16, 40, 2, 16, 16), {"stride": (2, 16, 16), "transposed": True}),
        ((1, 40, 3, 15, 22), (24, 40, 3, 5, 3), {"upsample": (3, 2, 2), "padding": 1}),
        ((1, 700, 2, 3, 4), (300, 700, 3, 3, 3), {"upsample": 2, "padding": "causal"}),
    ],
    ids=str,
)
def test_phases_in_partial_tiles_and_blocks(input, weight, options, order):
    make = Arrays("float32", order)
    arrays = make(input), make(weight)
    residual = make(rounded_reference(*arrays, **options).shape)
    assert_exact_in_each_family("cpu", *arrays, residual=residual, **options)


@pytest.mark.parametrize("padding", [0, 1, 2, 3, ((1, 2), (2, 0), (0, 1))], ids=str)
def test_every_winograd_kernel_is_exact_on_a_doubled_input(padding):
    make = Arrays("float32")
    arrays, options = (make(2, 20, 2, 3, 5), make(20, 20, 3, 3, 3)), {"padding": padding}
    options |= {"upsample": 2, "padding_mode": ("zeros", "replicate", "circular")}
    for kernel in voxconv.plan(*arrays, **options).candidates:
        assert_exact("cpu", *arrays, kernel=kernel, **options)


def test_doubling_takes_one_and_a_half_products_an_axis():
    make = specs("float32")
    plan = voxconv.plan(make(1, 256, 8, 32, 32), make(256, 256, 3, 3, 3), padding=1, upsample=2)
    assert "27 products for 8 outputs, and not 216" in str(plan)


def test_the_doubled_algorithms_are_exact_where_their_differences_are_largest():
    signs = (-1.0) ** np.indices((1, 1, 3, 3, 3)).sum(axis=0)
    input = np.broadcast_to(4 * signs, (1, 2400, 3, 3, 3)).astype(np.float32)
    weight = np.full((16, 2400, 3, 3, 3), 4, np.float32)
    weight[:, ::2, 1] = 3
    for padding in (1, 2):
        assert_exact(
            "cpu", input, weight, padding=padding, upsample=2, kernel="winograd_2x2x2_portable"
        )


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, 3e38])
@pytest.mark.parametrize("padding", [1, 2])
def test_a_doubled_input_is_non_finite_only_where_the_reference_is(padding, value):
    make = Arrays("float32", real=True)
    input, weight = make(1, 16, 3, 4, 4), abs(make(16, 16, 3, 3, 3)) / 64
    input[0, 3, 1, 1, 2], input[0, 3, 1, 2, 2] = value, -value
    options = {"padding": padding, "upsample": 2, "activation": "relu"}
    assert_close("cpu", input, weight, kernel="winograd_2x2x2_portable", **options)


@pytest.mark.parametrize("order", ORDERS)
def test_the_number_of_threads_changes_no_bit(order, monkeypatch):
    make = Arrays("float32", order, real=True)
    input, weight = 3 + make(2, 24, 6, 70, 90), make(24, 24, 1, 3, 3)
    scaled = voxconv.Normed(input, "group", groups=2, scale=make(24), shift=make(24))
    calls = [
        lambda: voxconv.conv3d(scaled, weight, padding=(0, 1, 1)),
        lambda: voxconv.norm(input, "group", groups=2),
        lambda: voxconv.norm(input, "instance", per_frame=True),
        lambda: voxconv.norm(input, "layer"),
        lambda: voxconv.conv3d(voxconv.Normed(input, "instance"), weight, upsample=(1, 2, 2)),
        lambda: convolve(voxconv.Normed(input, "rms"), weight, stride=(1, 2, 2), transposed=True),
    ]
    for call in calls:
        results = []
        for threads in (1, 2, 3, 7):
            monkeypatch.setattr("voxconv._backends.cpu.threads.chosen", threads)
            results.append(call())
        for first, second in itertools.pairwise(results):
            assert_same(first, second)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("threads", [1, 16])
def test_real_blocks_need_32_mib_a_thread_beside_the_tensors_that_their_plans_show(
    threads, order, monkeypatch
):
    monkeypatch.setattr("voxconv._backends.cpu.threads.chosen", threads)
    for layer in layers("blocks").values():
        for shape in (layer.small_input, layer.input, (64, *layer.input[1:])):
            plan = voxconv.plan(**layer.arguments(shape, specs("float32", order)))
            assert plan.workspace_bytes - temporary_bytes(plan) <= threads * 32 << 20, layer.name
            assert len(plan._temporaries) == sum("writing" in step for step in plan.steps)


@given(
    channels=st.integers(1, 5000),
    filters=st.integers(1, 5000),
    filter=st.tuples(*[st.sampled_from([1, 2, 3, 3, 4, 7])] * 3),
    factors=st.tuples(*[st.sampled_from([1, 2, 2, 3, 4])] * 3),
    extents=st.tuples(*[st.integers(7, 300)] * 3),
    kind=st.sampled_from(["rms", "instance"]),
    order=st.sampled_from(ORDERS),
)
def test_so_does_any_other_block(channels, filters, filter, factors, extents, kind, order):
    make = specs("float32", order)
    x = make(3, channels, *extents)
    normed = voxconv.Normed(x, kind, x, x, per_frame=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("voxconv._backends.cpu.threads.chosen", 1)
        for plan in (
            voxconv.plan(normed, residual=x),
            voxconv.plan(normed, make(filters, channels, *filter), upsample=factors),
            voxconv.plan(normed, make(channels, filters, *filter), None, factors, transposed=True),
        ):
            assert plan.workspace_bytes - temporary_bytes(plan) <= 32 << 20
