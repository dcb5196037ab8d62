"""`accelerate` on layers that hooks, patches or subclasses have changed."""

import copy
import gc
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from pytorch.models import (
    assert_runs_on_voxconv,
    build,
    distance,
    run,
)
from voxconv.torch import accelerate, report, restore

pytest.importorskip("diffusers")
pytestmark = pytest.mark.needs("cpu")


@pytest.mark.parametrize("hooks_first", [False, True])
@pytest.mark.parametrize("name", ["wan21", "hunyuan", "cogvideox"])
@pytest.mark.parametrize("kind", ["offloading", "layerwise casting"])
def test_hooks_that_bring_the_weights_only_when_needed_keep_working(kind, name, hooks_first):
    def add_hooks(model):
        if kind == "offloading":
            pytest.importorskip("accelerate").cpu_offload(model, torch.device("cpu"))
        else:
            model.enable_layerwise_casting(torch.bfloat16, model.dtype)
        return model

    (model, x), original = build(name), add_hooks(build(name)[0])
    model = accelerate(add_hooks(model)) if hooks_first else add_hooks(accelerate(model))
    exact = run(add_hooks(build(name, torch.float64)[0]), x.double())
    assert_runs_on_voxconv(model, original, x, exact)
    assert torch.equal(run(restore(model), x), run(original, x))


@pytest.mark.parametrize("name", ["hunyuan", "cogvideox", "ltx"])
def test_a_hook_or_a_wrapper_on_the_inner_convolution_gets_the_padded_input(name):
    (original, x), model = build(name), accelerate(build(name)[0])
    for each in (original, model):
        each.encoder.conv_in.conv.register_forward_pre_hook(lambda _, given: given[0].flip(2))
        each.decoder.conv_in.conv = nn.Sequential(nn.Tanh(), each.decoder.conv_in.conv)
    assert_runs_on_voxconv(model, original, x)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("before", [False, True])
def test_a_method_that_is_replaced_on_the_class_runs(before, fuse, monkeypatch):
    def circular(self, input, weight, bias):
        return F.conv3d(F.pad(input, (1, 1, 0, 0, 0, 0), "circular")[..., 2:], weight, bias)

    def centred(self, x, cache_x=None):
        return nn.Conv3d.forward(
            self, F.pad(x, [n // 2 for n in self.kernel_size[::-1] for _ in "lh"])
        )

    original, x = build("wan21")[0].encoder.conv_in, torch.randn(1, 3, 4, 5, 6)
    unpatched, model = run(original, x), copy.deepcopy(original)
    for kind, name, method in (
        (nn.Conv3d, "_conv_forward", circular),
        (type(model), "forward", centred),
    ):
        with monkeypatch.context() as patch:
            accelerate(model, fuse=fuse)
            patch.setattr(kind, name, method)
            if before:
                accelerate(model, fuse=fuse)
            assert distance(run(model, x), unpatched) > 0.1
            assert_runs_on_voxconv(model, original, x)


class Eighths(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        if function is not torch.conv3d:
            return super().__torch_function__(function, types, arguments, keywords)
        input, weight, *rest = arguments
        return function(input, weight.as_subclass(torch.Tensor) / 8, *rest)


@pytest.mark.parametrize("fuse", [False, True])
def test_a_weight_whose_class_decodes_it_is_left_to_pytorch(fuse):
    model, x = nn.Conv3d(2, 3, 1, bias=False), torch.randn(1, 2, 2, 2, 2)
    expected = run(model, x) / 8
    model.weight = nn.Parameter(model.weight.detach().as_subclass(Eighths))
    assert torch.equal(run(accelerate(model, fuse=fuse), x), expected)
    assert "a Eighths" in report(model)


def test_a_layer_that_was_offloaded_is_pickled():
    hooks = pytest.importorskip("accelerate.hooks")
    original, x = build("wan21")[0].encoder.conv_in, torch.randn(1, 3, 2, 4, 4)
    model = accelerate(copy.deepcopy(original))
    hooks.add_hook_to_module(model, hooks.AlignDevicesHook("cpu", offload=True))
    hooks.remove_hook_from_module(model)
    assert_runs_on_voxconv(pickle.loads(pickle.dumps(model)), original, x)


class Standardised(nn.Conv3d):
    def forward(self, x):
        weight = self.weight - self.weight.mean()
        return F.conv3d(x, weight, bias=self.bias, padding="same", dilation=self.dilation)


class Doubled(nn.Conv3d):
    def _conv_forward(self, input, weight, bias):
        return super()._conv_forward(2 * input, weight, bias)


class Shifted(nn.Conv3d):
    def forward(self, x):
        return super().forward(x + 1)


MODULES = {
    "its own F.conv3d": lambda: Standardised(4, 6, (2, 3, 3), dilation=(1, 2, 1)),
    "its own _conv_forward": lambda: Doubled(4, 6, 3, padding=1, padding_mode="reflect"),
    "super().forward": lambda: Shifted(4, 6, 3, stride=2, groups=2),
    "circular": lambda: nn.Conv3d(4, 6, (2, 3, 4), padding="same", padding_mode="circular"),
    "replicate": lambda: nn.Conv3d(4, 6, 3, 1, (0, 1, 2), bias=False, padding_mode="replicate"),
    "parametrised": lambda: nn.utils.parametrizations.weight_norm(
        nn.Conv3d(4, 6, 3, padding="valid")
    ),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", MODULES)
def test_any_subclass_and_padding_mode_runs_on_voxconv_and_is_restored(name):
    original, x = MODULES[name](), torch.randn(2, 4, 5, 6, 7)
    model = accelerate(accelerate(copy.deepcopy(original)))
    for given in (x, x[0]):
        assert_runs_on_voxconv(model, original, given)
    assert "2 calls ran on voxconv" in report(model)
    assert "conv3d:" not in report(model)
    model(x).sum().backward()
    assert "conv3d: gradients are needed" in report(model)
    with torch.no_grad():
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        compiled(x)
        assert_runs_on_voxconv(compiled, original, x)
    assert not {"forward", "_conv_forward", "_call_impl"} & vars(restore(model)).keys()


def test_deleting_a_model_frees_its_weights_without_the_cycle_collector(request):
    request.addfinalizer(gc.enable)
    model, x = accelerate(nn.Sequential(Shifted(2, 2, 1), nn.ReLU())), torch.ones(1, 2, 2, 2, 2)
    run(model, x)
    gc.disable()
    run(model, x)
    storage = StorageWeakRef(model[0].weight.untyped_storage())
    del model
    assert storage.expired()


@pytest.mark.parametrize("fuse", [False, True])
@torch.no_grad()
def test_tracers_see_the_original_or_are_told_to_restore_it(fuse, monkeypatch):
    original, x = (
        nn.Sequential(Standardised(2, 2, 3), nn.Conv3d(2, 3, 1)),
        torch.randn(1, 2, 3, 3, 3),
    )
    model = accelerate(copy.deepcopy(original), fuse=fuse)
    assert inspect.signature(model[0].forward) == inspect.signature(original[0].forward)
    assert torch.fx.symbolic_trace(model).code == torch.fx.symbolic_trace(original).code
    assert torch.equal(torch.jit.trace(model, x)(x), original(x))
    torch.testing.assert_close(torch.export.export(model[0], (x,)).module()(x), original[0](x))
    with pytest.raises(RuntimeError, match=r"voxconv\.torch\.restore"):
        torch.jit.script(model)
    assert torch.equal(torch.jit.script(restore(model)[1])(x), original[1](x))

    # torch.onnx.export is torch.export with this flag, and then a translation of ATen's operators.
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    assert "voxconv" not in str(torch.export.export(accelerate(model, fuse=fuse), (x,)).graph)
