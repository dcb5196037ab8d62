"""`accelerate` on models as people ship them: TorchScript, exported programs, and with wrappers."""

import copy
import functools
import io
import pickle
import warnings
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from pytorch.models import (
    assert_as_accurate,
    assert_matches_original,
    build,
    in_float64,
    left_to_pytorch,
    run,
)
from voxconv.torch import accelerate, report, restore

pytest.importorskip("diffusers")
pytestmark = [
    pytest.mark.needs("cpu"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"),
]


def reloaded(module):
    torch.jit.save(module, file := io.BytesIO())
    return torch.jit.load(io.BytesIO(file.getvalue()))


FORMS = {
    "scripted": lambda model, x: reloaded(torch.jit.script(model)),
    "traced": lambda model, x: reloaded(torch.jit.trace(model, x)),
    "frozen": lambda model, x: torch.jit.freeze(torch.jit.trace(model, x)),
    "scripted and frozen": lambda model, x: torch.jit.freeze(torch.jit.script(model)),
    "exported": lambda model, x: torch.export.export(model, (x,)).module(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["dynunet", "unet", "segresnet"])
def test_a_shipped_network_leaves_no_norm_or_convolution_to_pytorch(name, form):
    original, x = build(name)
    model = FORMS[form](original, x)
    assert accelerate(model) is model
    result, left = left_to_pytorch(lambda: run(model, x))
    assert left == (0, 0, 0)
    assert_matches_original(name, result)
    assert "fused: norm" in report(model)
    assert ("trilinear" in report(model)) == (name == "segresnet")
    assert left_to_pytorch(lambda: run(restore(model), x))[1][1] > 0


@pytest.mark.parametrize("form", ["traced", "exported"])
@pytest.mark.parametrize("name", ["wan21", "ltx"])
def test_a_shipped_decoder_has_its_norms_and_padding_fused(name, form):
    original = build(name)[0].decoder
    x = torch.randn(1, 4 if name == "wan21" else 8, 2, 2, 3)
    model = accelerate(FORMS[form](copy.deepcopy(original), x))
    result, left = left_to_pytorch(lambda: run(model, x))
    assert left == (0, 0, 0)
    assert_as_accurate(result, run(original, x), in_float64(original, x))
    assert "conv_in" in report(model)


def test_a_symbolically_traced_model_is_fused_and_pickled():
    original, x = nn.Sequential(nn.Conv3d(2, 3, 1), nn.ReLU()), torch.randn(1, 2, 2, 2, 2)
    model = accelerate(torch.fx.symbolic_trace(copy.deepcopy(original)))
    for each in (model, pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        torch.testing.assert_close(run(each, x), run(original, x))
    assert "fused: activation" in report(model)


class Streaming(nn.Module):
    cache: list[torch.Tensor]

    def __init__(self):
        super().__init__()
        self.conv, self.cache, self.last = nn.Conv3d(2, 2, (2, 1, 1)), [], torch.zeros(1)

    def forward(self, x, times: int = 2, seen: list[int] | None = None):
        if seen is not None:
            seen.append(times)
        if x.size(1) != 2:
            raise ValueError(f"it has {x.size(1)} channels")
        for index in range(times):
            if len(self.cache) <= index:
                self.cache.append(x[:, :, :1])
            past, self.cache[index] = self.cache[index], x[:, :, -1:]
            x = F.relu(self.conv(torch.cat([past, x], 2)))
        self.last = x
        return {"result": x}, times


@torch.no_grad()
def test_a_script_keeps_its_control_flow_its_state_and_its_errors():
    original = torch.jit.script(Streaming())
    model, seen = accelerate(reloaded(original)), []
    for keywords in ({}, {"times": 3}, {"seen": seen}):
        x = torch.randn(1, 2, 3, 2, 2)
        torch.testing.assert_close(model(x, **keywords), original(x, **keywords))
        torch.testing.assert_close((model.cache, model.last), (original.cache, original.last))
    assert ({type(each) for each in (*model.cache, model.last)}, seen) == ({torch.Tensor}, [])
    assert "7 calls ran on voxconv" in report(model)
    with pytest.raises(torch.jit.Error, match="it has 1 channels"):
        model(x[:, :1])
    with pytest.raises(RuntimeError, match="missing value for argument 'x'"):
        model()
    torch.testing.assert_close(reloaded(model)(x), original(x))


def test_a_script_that_needs_gradients_runs_as_it_is():
    model = accelerate(torch.jit.script(nn.Conv3d(1, 1, 1)))
    model(torch.ones(1, 1, 1, 1, 2)).sum().backward()
    assert model.weight.grad.item() == 2


class Pair(NamedTuple):
    first: torch.Tensor


class Named(nn.Conv3d):
    def forward(self, x):
        return Pair(F.conv3d(x, self.weight))


def test_a_script_that_cannot_be_followed_is_left_with_a_warning():
    model, x = torch.jit.script(Named(1, 1, 1)), torch.ones(1, 1, 1, 1, 1)
    with pytest.warns(UserWarning, match="can do nothing .* has a named tuple"):
        assert run(accelerate(model), x).first.item() == model.weight.item()
    with pytest.warns(UserWarning, match="leaves a part .* has a named tuple"):
        accelerate(nn.Sequential(nn.Conv3d(1, 1, 1), model))


def test_an_exported_program_itself_is_refused_with_the_way_out():
    with pytest.raises(TypeError, match=r"Give its `\.module\(\)`"):
        accelerate(torch.export.export(nn.ReLU(), (torch.ones(1),)))


def test_monais_sliding_window_keeps_the_fusion_and_the_metadata():
    monai = pytest.importorskip("monai")
    original, x = build("dynunet")
    given = monai.data.MetaTensor(x[:1], affine=2 * torch.eye(4), meta={"patient": "p7"})

    @torch.no_grad()
    def infer(model):
        return monai.inferers.sliding_window_inference(given, (8, 16, 16), 2, model)

    result, left = left_to_pytorch(lambda: infer(accelerate(copy.deepcopy(original))))
    expected = infer(original)
    assert (left, type(result), result.meta["patient"]) == ((0, 0, 0), type(given), "p7")
    torch.testing.assert_close(
        (result, result.affine), (expected, expected.affine), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("hooks_first", [False, True])
def test_fp8_casting_keeps_the_fusion(hooks_first):
    def cast(model):
        model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
        return model

    (model, x), original = build("wan21"), cast(build("wan21")[0])
    model = accelerate(cast(model)) if hooks_first else cast(accelerate(model))
    result, left = left_to_pytorch(lambda: run(model, x))
    assert left == (0, 0, 0)
    assert "cache, padding and residual" in report(model)
    torch.testing.assert_close(result, run(original, x), atol=1e-4, rtol=0)


def test_a_model_that_is_accelerated_before_it_has_weights_is_fused():
    with pytest.importorskip("accelerate").init_empty_weights(), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        model = accelerate(build("wan21")[0])
    original, x = build("wan21")
    model.load_state_dict(original.state_dict(), assign=True)
    result, left = left_to_pytorch(lambda: run(model, x))
    assert left == (0, 0, 0)
    assert_matches_original("wan21", result)


@pytest.mark.parametrize("how", ["wrapped", "in place", "forward"])
def test_a_part_that_is_compiled_later_gets_plain_tensors(how):
    original = nn.Sequential(*(nn.Sequential(nn.Conv3d(2, 2, 1), nn.ReLU()) for _ in range(2)))
    model, x = accelerate(copy.deepcopy(original)), torch.randn(1, 2, 2, 2, 2)
    settings = {"backend": "aot_eager", "fullgraph": True}
    if how == "wrapped":
        model[1] = torch.compile(model[1], **settings)
    elif how == "in place":
        model[1].compile(**settings)
    else:
        model[1].forward = torch.compile(model[1].forward, **settings)
    torch.testing.assert_close(run(model, x), run(original, x))
    assert "fused: activation" in report(model)
    assert "a part is compiled" in report(model)


def test_a_2d_convolution_is_taken_only_over_the_frames_of_a_volume():
    with pytest.warns(UserWarning, match="only over a volume's frames"):
        model = accelerate(nn.Sequential(nn.Flatten(0, -4), nn.Conv2d(2, 2, 3)))
    for shape, left in (((3, 2, 4, 4), 1), ((1, 3, 2, 4, 4), 0)):
        assert left_to_pytorch(functools.partial(run, model, torch.ones(shape)))[1] == (0, left, 0)


def test_a_transformer_has_only_its_patch_embedding_changed():
    model = nn.Sequential(nn.Conv3d(1, 4, 1), nn.Flatten(), nn.Linear(32, 32), nn.GELU())
    run(accelerate(model), torch.ones(1, 1, 2, 2, 2))
    assert ["_call_impl" in vars(each) for each in model.modules()] == [False, True] + [False] * 3
    assert "1 calls ran on voxconv, and 0 were left" in report(model)
