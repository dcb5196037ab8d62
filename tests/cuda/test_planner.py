"""What the planner chooses for real layers at full size, on GPUs that need not be here."""

import math
import weakref

import numpy as np
import pytest

import voxconv
from helpers import DTYPES, Arrays, counted, specs
from voxconv._backends import load_backend
from voxconv._backends.cuda.models import MODELS
from voxconv._backends.cuda.packing import PACKED_WEIGHT
from voxconv._tools.layers import layers

DEVICES = ("a100", "rtx4090", "h100")
ORDERS = ("last", "contiguous")
VAE_LAYERS = [
    layer
    for name, layer in layers().items()
    if name.startswith(("wan", "hunyuan", "cogvideox", "ltx"))
]


def recipe_of(plan):
    return plan._steps[0].work


def planned(layer, device, dtype="float16", order="last"):
    return voxconv.plan(**layer.arguments(layer.input, specs(dtype, order)), device=device)


def useful_multiply_adds(layer):
    arguments = layer.arguments(layer.input, specs())
    return recipe_of(
        voxconv.plan(**arguments, device="a100", kernel="direct_simple")
    ).op.multiply_adds


@pytest.mark.parametrize("device", MODELS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", ORDERS)
def test_every_layer_plans_within_the_workspace_and_dense_ones_get_tensor_cores(
    device, dtype, order
):
    for layer in layers().values():
        plan = planned(layer, device, dtype, order)
        recipe = recipe_of(plan)
        weights = recipe.workspaces.get(PACKED_WEIGHT)
        assert plan.workspace_bytes - (weights.nbytes if weights else 0) < 256 << 20, layer.name
        assert plan.kernel == plan.candidates[0]
        if layer.groups == 1 and min(layer.input[1], layer.out_channels) >= 16:
            assert recipe.kernel.family.uses_tensor_cores, layer.name
        if recipe.kernel.family.uses_tensor_cores:
            assert recipe.kernel.shared_bytes <= MODELS[device].shared_bytes


@pytest.mark.parametrize("device", DEVICES)
def test_aligned_channels_last_layers_are_one_launch_with_no_workspace(device):
    aligned = (layer for layer in layers().values() if layer.input[1] % 8 == 0)
    plans = {layer.name: planned(layer, device) for layer in aligned}
    unsplit = {name: plan for name, plan in plans.items() if recipe_of(plan).splits == 1}
    assert len(unsplit) > len(layers()) / 2
    for name, plan in unsplit.items():
        assert (recipe_of(plan).launch_count, plan.workspace_bytes) == (1, 0), name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("order", ORDERS)
def test_the_vae_layers_waste_little_arithmetic_on_wide_tiles(device, order):
    useful = issued = on_wide_tiles = with_many_filters = 0
    for layer in VAE_LAYERS:
        recipe = recipe_of(planned(layer, device, order=order))
        work = layer.calls * useful_multiply_adds(layer)
        tensor_cores = recipe.kernel.family.uses_tensor_cores
        useful += work
        issued += layer.calls * recipe.issued_multiply_adds if tensor_cores else work
        if layer.out_channels >= 128:
            with_many_filters += work
            on_wide_tiles += work * (recipe.kernel.tile[0] >= 128 and recipe.kernel.tile[1] >= 64)
    assert 0.997 <= useful / issued <= 1
    assert on_wide_tiles / with_many_filters >= 0.99


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name", ["wan21_decode_res96", "wan22_encode_res160", "wan21_decode_res192"]
)
def test_96_160_and_192_filters_fill_their_tiles(device, name):
    layer = layers()[name]
    assert recipe_of(planned(layer, device)).kernel.tile[1] == layer.out_channels


@pytest.mark.needs("emulator")
def test_the_issued_multiply_adds_are_those_that_the_emulator_counts():
    make = Arrays()
    arguments = {"input": make(1, 40, 3, 9, 9), "weight": make(104, 40, 1, 3, 3), "padding": 1}
    for kernel in ("fused_f16_192x160x32", "optimized_f16_128x64x32"):
        arguments |= {"kernel": kernel, "backend": "emulator"}
        counts = counted(lambda: voxconv.conv3d(**arguments))  # noqa: B023
        recipe = recipe_of(voxconv.plan(**arguments))
        assert counts["tensor_multiply_adds"] == recipe.issued_multiply_adds


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("filters", [32, 64, 128, 512])
def test_a_plain_convolution_with_a_bias_stays_on_stock_cutlass(device, filters):
    make = specs()
    arrays = make(1, 64, 16, 64, 64), make(filters, 64, 3, 3, 3), make(filters)
    assert voxconv.plan(*arrays, padding="causal", device=device).kernel.startswith("optimized")
    assert voxconv.plan(*arrays, activation="silu", device=device).kernel.startswith("fused")


@pytest.mark.parametrize(
    ("input", "filter"), [((2, 64, 8, 1, 1), (2, 3, 2)), ((2, 64, 16, 16, 1), (1, 2, 2))], ids=str
)
def test_so_does_one_that_is_one_element_wide(input, filter):
    plan = voxconv.plan(specs()(input), specs()(256, 64, *filter), padding="same", device="a100")
    assert "optimized_f16_64x64x32" in plan.candidates


@pytest.mark.needs("emulator")
def test_the_workspace_lives_until_the_call_has_waited_for_its_kernels(monkeypatch):
    device, owners, alive = load_backend("emulator").open(None), [], []
    allocate = device.allocate

    def noting_allocate(*arguments):
        array = allocate(*arguments)
        owners.append(weakref.ref(array.owner))
        return array

    monkeypatch.setattr(device, "allocate", noting_allocate)
    monkeypatch.setattr(
        device, "download", lambda *_: alive.extend(o() is not None for o in owners)
    )
    make = Arrays(order="contiguous")
    voxconv.conv3d(
        make(1, 16, 3, 4, 4), make(16, 16, 2, 2, 2), backend="emulator", kernel="fused_f16_64x64x32"
    )
    assert alive == [True, True]


def test_a_tiny_grid_is_split_along_its_reduction():
    assert recipe_of(planned(layers()["dynunet_bottleneck_4cubed"], "a100")).splits > 8


@pytest.mark.parametrize("input_order", ORDERS)
@pytest.mark.parametrize("weight_order", ORDERS)
def test_patches_are_multiplied_in_place_as_a_plain_gemm(input_order, weight_order):
    input = specs(order=input_order)(28672, 3, 2, 14, 14)
    weight = specs(order=weight_order)(1280, 3, 2, 14, 14)
    recipe = recipe_of(voxconv.plan(input, weight, stride=(2, 14, 14), device="a100"))
    assert (recipe.core.taps, recipe.core.in_channels, recipe.packing.input) == (1, 1176, None)
    assert bool(recipe.packing.weight) == (input_order != weight_order)


def test_the_patches_of_a_whole_video_are_gathered_into_a_gemm_of_the_same_size():
    make = specs(order="contiguous")
    input, weight = make(8, 3, 16, 224, 224), make(768, 3, 2, 16, 16)
    core = recipe_of(voxconv.plan(input, weight, stride=(2, 16, 16), device="a100")).core
    assert (core.taps, math.prod(core.input.shape)) == (1, math.prod(input.shape))


@pytest.mark.parametrize(
    ("input", "filter"),
    [
        ((1, 16, 124, 1282, 722), (1, 3, 3)),
        ((1, 32, 512, 512, 256), (1, 1, 1)),
        ((1, 128, 256, 256, 256), (3, 3, 3)),
        ((1, 8, 1024, 2048, 2048), (3, 3, 3)),
    ],
    ids=str,
)
@pytest.mark.parametrize("order", ORDERS)
def test_huge_tensors_are_covered_by_their_pieces_with_little_workspace(input, filter, order):
    make = specs(order=order)
    plan = voxconv.plan(make(input), make(32, input[1], *filter), padding="same", device="h100")
    assert plan.workspace_bytes < 256 << 20
    launches = [launch for launch in recipe_of(plan).launches if launch.kernel == plan.kernel]
    assert sum(launch.op.positions for launch in launches) == math.prod(input[2:])
    assert max(launch.op.positions for launch in launches) <= 2**30


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"padding_mode": "replicate"}, "does not take replicate"),
        ({"activation": "relu"}, "does not take relu"),
        ({"bias": voxconv.Spec((16,), "float32")}, "bias of the result's dtype"),
        ({"weight": specs()(12, 16, 3, 3, 3)}, "channels are a multiple of 8"),
        ({"weight": specs()(16, 16, 33, 1, 1)}, "filter extents of at most 32"),
        ({"input": specs()(1, 16, 64, 1024, 1024)}, "span less than 2 GiB"),
        ({"out_dtype": np.float32}, "it writes float16, and the result is float32"),
    ],
)
def test_a_forced_kernel_that_cannot_run_is_refused_with_the_reason(change, reason):
    arguments = {"input": specs()(1, 16, 40, 8, 8), "weight": specs()(16, 16, 3, 3, 3), **change}
    with pytest.raises(ValueError, match=f"{reason}.*These can: .*'direct_simple'"):
        voxconv.plan(**arguments, padding=1, device="a100", kernel="optimized_f16_128x128x32")


def test_a_plan_prints_readably_and_unknown_devices_are_listed():
    layer = layers()["wan21_decode_res96"]
    text = str(planned(layer, "RTX 4090"))
    assert "kernel:     fused_f16_256x96x32" in text
    assert "1 launch on rtx4090" in text
    with pytest.raises(ValueError, match="'a100', 'rtx3090'"):
        planned(layer, "voodoo2")
