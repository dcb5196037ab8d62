"""Tiny forms of real models match their originals, and leave little to PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F

from pytorch.models import (
    RECIPES,
    assert_as_accurate,
    assert_matches_original,
    build,
    in_float64,
    left_to_pytorch,
    original_result,
    pytorchs_convolutions,
    run,
)
from voxconv.torch import accelerate

pytest.importorskip("diffusers")
pytestmark = pytest.mark.needs("cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", RECIPES)
def test_a_model_matches_its_original_with_no_convolution_left_to_pytorch(name, dtype, monkeypatch):
    # Cosmos needs this, which PyTorch lacks for bfloat16 on a CPU.
    pool, wide = F.avg_pool3d, torch.float64
    monkeypatch.setattr(F, "avg_pool3d", lambda x, *a, **k: pool(x.to(wide), *a, **k).to(x.dtype))
    model, x = build(name, dtype)
    keys = list(model.state_dict())
    assert accelerate(model) is model
    result, left = pytorchs_convolutions(lambda: run(model, x))
    assert (left, list(model.state_dict())) == ([], keys)
    assert_matches_original(name, result)


def test_the_profiler_does_see_pytorchs_convolutions():
    assert pytorchs_convolutions(lambda: run(*build("qwen2")))[1] == [[32, 3, 2, 14, 14]]


@pytest.mark.needs("emulator")
@pytest.mark.parametrize(("name", "frames"), [("wan21", 5), ("segresnet", 8), ("unet", 8)])
def test_a_model_matches_with_its_blocks_on_the_emulator(name, frames):
    original, x = build(name)
    model, x = accelerate(copy.deepcopy(original), backend="emulator"), x[:, :, :frames, :8, :8]
    result, left = left_to_pytorch(lambda: run(model, x))
    assert left == (0, 0, 0)
    assert_as_accurate(result, run(original, x), in_float64(original, x))


# Of norms, convolutions of any kind, and paddings. The norms are those of attention, on three axes.
# The paddings come before an average, a reshape or a wavelet's last step.
LEFT = {"wan22": (0, 0, 12), "hunyuan": (2, 0, 0), "cogvideox": (0, 0, 6), "cosmos": (0, 0, 1)}


@pytest.mark.parametrize("name", RECIPES)
def test_how_much_each_model_leaves_to_pytorch(name):
    model, x = build(name)
    assert left_to_pytorch(lambda: run(model, x))[1][1] > 0
    assert left_to_pytorch(lambda: run(accelerate(model), x))[1] == LEFT.get(name, (0, 0, 0))


@pytest.mark.parametrize("name", ["wan21", "cogvideox", "dynunet"])
def test_autocast_and_inference_mode_are_followed(name):
    original, x = build(name)
    model = accelerate(copy.deepcopy(original))
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        (result, left), theirs = left_to_pytorch(lambda: run(model, x)), run(original, x)
    assert (left, result.dtype) == (LEFT.get(name, (0, 0, 0)), theirs.dtype)
    assert_as_accurate(result, theirs, original_result(name, torch.float64))
