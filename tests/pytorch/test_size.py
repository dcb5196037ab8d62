"""Calls that are too small to gain by fusion."""

import warnings

import pytest
import torch
from torch import nn

from pytorch.models import assert_matches_original, build, left_to_pytorch, run
from voxconv.torch import accelerate, report

pytestmark = pytest.mark.needs("cpu")

SMALL, LARGE = (1, 16, 4, 16, 16), (1, 16, 8, 32, 32)


@pytest.fixture(autouse=True)
def fused_at_any_size():
    """Overrides the fixture that lifts the limit."""


def block():
    return nn.Sequential(nn.GroupNorm(2, 16), nn.ReLU(), nn.Conv3d(16, 16, 3, padding=1))


@torch.no_grad()
def left(model, shape):
    """How many norms and convolutions."""
    return left_to_pytorch(lambda: model(torch.randn(shape)))[1][:2]


def test_each_call_goes_by_its_own_size():
    model = accelerate(block())
    assert left(model, LARGE) == (0, 0)
    assert "too small" not in report(model)
    assert [left(model, shape) for shape in (SMALL, LARGE, SMALL)] == [(1, 0), (0, 0), (1, 0)]
    assert "Some calls were not fused: they are too small to gain" in report(model)


def test_a_named_back_end_fuses_at_any_size():
    assert left(accelerate(block(), backend="cpu"), SMALL) == (0, 0)


def test_parts_decide_again_once_the_model_has_upsampled():
    model = nn.Sequential(block(), nn.Upsample(scale_factor=2), block())
    assert left(accelerate(model), SMALL) == (1, 0)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_small_calls_of_torchscript_run_as_they_did():
    model = accelerate(torch.jit.script(block()))
    assert [left(model, shape) for shape in (SMALL, LARGE)] == [(1, 1), (0, 0)]


@torch.no_grad()
def test_a_failed_small_call_leaves_no_mark_on_the_next():
    with pytest.raises(RuntimeError):
        accelerate(nn.Sequential(nn.Conv3d(1, 1, 3), nn.Linear(5, 5)))(torch.randn(1, 1, 8, 64, 64))
    assert left(accelerate(block()), LARGE) == (0, 0)


@torch.no_grad()
def test_a_tracer_is_not_asked_for_sizes():
    model = accelerate(block()[1:])  # PyTorch's own GroupNorm asks.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.simplefilter("error", torch.jit.TracerWarning)
        traced = torch.jit.trace(model, torch.randn(SMALL))
    assert left(traced, LARGE) == (0, 1)


@pytest.mark.parametrize("name", ["wan21", "cogvideox", "segresnet"])
def test_tiny_models_match_and_give_the_same_bits_on_every_call(name):
    model, x = build(name)
    result = run(accelerate(model), x)
    assert "too small" in report(model)
    assert_matches_original(name, result)
    assert torch.equal(run(model, x), result)
