"""`voxconv.torch.accelerate`, on real models' classes and on awkward ones."""

import copy
import functools
import gc
import inspect
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.flop_counter import FlopCounterMode

import voxconv
from helpers import run_python
from pytorch.models import (
    RECIPES,
    assert_as_accurate,
    assert_matches_original,
    build,
    distance,
    in_float64,
    left_to_pytorch,
    original_result,
    pytorchs_convolutions,
    run,
)
from voxconv.torch import _launch, accelerate, report, restore

pytest.importorskip("diffusers")
pytestmark = pytest.mark.needs("cpu")


def assert_runs_on_voxconv(model, original, x, exact=None):
    result, left = pytorchs_convolutions(lambda: run(model, x))
    assert left == []
    assert_as_accurate(
        result, run(original, x), in_float64(original, x) if exact is None else exact
    )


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


def test_our_calls_have_names_in_a_profile():
    model, x = build("segresnet")
    prepared = voxconv.prepare(torch.ones(2, 1, 1, 1, 1), transposed=True)
    with torch.profiler.profile() as profile:
        run(accelerate(model), x), voxconv.norm(x, "rms"), prepared(x)
    names = {event.name() for event in profile.profiler.kineto_results.events()}
    assert names >= {f"voxconv::{n}" for n in ("conv3d", "trilinear", "norm", "conv_transpose3d")}


@pytest.mark.parametrize("name", ["wan21", "cogvideox", "dynunet"])
def test_a_model_is_copied_and_pickled_and_each_copy_has_its_own_weights(name):
    original, x = build(name)
    model = accelerate(copy.deepcopy(original))
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    for parameter in model.parameters():
        parameter.data.zero_()
    for other in copies:
        assert_runs_on_voxconv(other, original, x)


@pytest.mark.parametrize("name", ["wan21", "ltx"])
def test_new_weights_are_seen_however_they_arrive(name, tmp_path):
    original, x = build(name)
    model = accelerate(copy.deepcopy(original))
    run(model, x)
    for each in (original, model):
        for module in each.modules():
            if isinstance(module, nn.Conv3d):
                module.weight.data += 0.01  # As a LoRA merge does, which leaves _version alone.
    assert_runs_on_voxconv(model, original, x)

    original = build(name)[0]
    model.load_state_dict(original.state_dict())
    assert_runs_on_voxconv(model.to(torch.float64).to(torch.float32), original, x)
    model.save_pretrained(tmp_path)
    assert torch.equal(run(type(original).from_pretrained(tmp_path), x), run(original, x))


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


def test_pytorchs_number_of_threads_is_followed_unless_ours_is_set(monkeypatch, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.setattr("voxconv._backends.cpu.threads.chosen", None)
    arrays = torch.ones(1, 32, 8, 32, 32), torch.ones(32, 32, 3, 3, 3)
    for count in (1, 3):
        torch.set_num_threads(count)
        assert f"on {count} CPU thread" in str(voxconv.plan(*arrays))
    voxconv.set_num_threads(2)
    assert "on 2 CPU threads" in str(voxconv.plan(*arrays))
    assert "1 threads" in run_python("-m", "voxconv", "info", OMP_NUM_THREADS="1").stdout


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


def test_deleting_a_model_frees_its_weights_without_the_cycle_collector(request):
    request.addfinalizer(gc.enable)
    model, x = accelerate(nn.Sequential(Shifted(2, 2, 1), nn.ReLU())), torch.ones(1, 2, 2, 2, 2)
    run(model, x)
    gc.disable()
    run(model, x)
    storage = StorageWeakRef(model[0].weight.untyped_storage())
    del model
    assert storage.expired()


def test_a_layer_that_was_offloaded_is_pickled():
    hooks = pytest.importorskip("accelerate.hooks")
    original, x = build("wan21")[0].encoder.conv_in, torch.randn(1, 3, 2, 4, 4)
    model = accelerate(copy.deepcopy(original))
    hooks.add_hook_to_module(model, hooks.AlignDevicesHook("cpu", offload=True))
    hooks.remove_hook_from_module(model)
    assert_runs_on_voxconv(pickle.loads(pickle.dumps(model)), original, x)


def test_a_layer_that_is_restored_within_an_accelerated_model_is_pytorchs():
    model = accelerate(nn.Sequential(nn.Conv3d(2, 3, 1), nn.Conv3d(3, 4, 1)))
    restore(model[1])
    assert pytorchs_convolutions(lambda: run(model, torch.ones(1, 2, 2, 2, 2)))[1] == [
        [4, 3, 1, 1, 1]
    ]


def test_flops_are_counted_as_pytorch_counts_its_own():
    def flops(function):
        with FlopCounterMode(display=False) as counter:
            function()
        return counter.get_total_flops()

    model, x = build("dynunet")
    expected = flops(lambda: run(model, x))
    assert flops(lambda: run(accelerate(model), x)) == expected > 0
    weight = torch.ones(1, 3, 2, 2, 3)
    ours = flops(lambda: voxconv.conv_transpose3d(x, weight, stride=2))
    assert ours == flops(lambda: F.conv_transpose3d(x, weight, stride=2))


def test_a_model_that_cannot_gain_gets_a_warning_with_the_reason():
    for model, reason in (
        (nn.Linear(2, 2), "no 3-D convolution"),
        (nn.Sequential(nn.ReLU()), "no 3-D convolution"),
        (torch.jit.script(nn.Linear(1, 1)), "no 3-D convolution"),
    ):
        with pytest.warns(UserWarning, match=f"can do nothing for this model: .*{reason}"):
            accelerate(model)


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


def test_restore_leaves_no_trace():
    model, x = build("cogvideox")
    before = [(type(module), set(vars(module))) for module in model.modules()]
    expected = run(model, x)
    assert restore(accelerate(model)) is model
    assert [(type(module), set(vars(module))) for module in model.modules()] == before
    assert torch.equal(run(model, x), expected)
    assert "not accelerated" in report(model)


def test_gradients_are_pytorchs_own():
    (original, x), model = build("wan21"), accelerate(build("wan21")[0])
    for each in (original, model):
        each(x[:, :, :5]).sample.square().sum().backward()
    assert torch.equal(model.encoder.conv_in.weight.grad, original.encoder.conv_in.weight.grad)
    assert "gradients are needed" in report(model)


@pytest.mark.parametrize(
    ("change", "reason"),
    [(torch.float64, "does not compute in torch.float64"), ("meta", "this 'meta' device")],
)
def test_other_dtypes_and_devices_are_left_to_pytorch(change, reason):
    model, x = accelerate(nn.Conv3d(2, 3, 1)).to(change), torch.ones(1, 2, 2, 2, 2).to(change)
    assert pytorchs_convolutions(lambda: run(model, x))[1]
    assert reason in report(model)


@pytest.mark.parametrize("x", [torch.ones(1, 5, 2, 2, 2), torch.ones(1, 2, 2, 2, 2).half()])
def test_a_wrong_input_gets_pytorchs_own_error(x):
    with pytest.raises(RuntimeError, match=r"expected input|should be the same"):
        run(accelerate(nn.Conv3d(2, 3, 1)), x)


@pytest.mark.parametrize("name", ["wan21", "cogvideox", "dynunet"])
def test_autocast_and_inference_mode_are_followed(name):
    original, x = build(name)
    model = accelerate(copy.deepcopy(original))
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        (result, left), theirs = left_to_pytorch(lambda: run(model, x)), run(original, x)
    assert (left, result.dtype) == (LEFT.get(name, (0, 0, 0)), theirs.dtype)
    assert_as_accurate(result, theirs, original_result(name, torch.float64))


def test_a_meta_tensor_of_monai_comes_back():
    model, x = build("dynunet")
    given = pytest.importorskip("monai.data").MetaTensor(x, meta={"patient": "p7"})
    result, left = pytorchs_convolutions(lambda: run(accelerate(model), given))
    assert (left, type(result), result.meta["patient"]) == ([], type(given), "p7")


def test_a_result_is_channels_last_only_where_pytorchs_is():
    original, x = nn.Conv3d(8, 8, 3), torch.randn(2, 8, 6, 6, 6)
    model = accelerate(copy.deepcopy(original))
    for given in (
        x,
        x.contiguous(memory_format=torch.channels_last_3d),
        x.transpose(1, 4).contiguous().transpose(1, 4),
    ):
        assert run(model, given).stride() == run(original, given).stride()


def test_circular_padding_and_a_contiguous_cache_drop_channels_last_as_in_pytorch():
    x = torch.randn(2, 3, 4, 6, 6).contiguous(memory_format=torch.channels_last_3d)
    circular = nn.Conv3d(3, 8, 3, padding=1, padding_mode="circular")
    for layer, inputs in (
        (circular, [x]),
        (build("wan21")[0].encoder.conv_in, [x, x[:, :, :2].contiguous()]),
    ):
        with torch.no_grad():
            expected = layer(*inputs).stride()
            assert accelerate(layer)(*inputs).stride() == expected


@pytest.mark.parametrize("winner", ["PyTorch", "voxconv"])
def test_tuning_keeps_the_faster_of_pytorch_and_voxconv(winner, monkeypatch):
    timed = []

    def stopwatch(function):
        timed.append(function)
        is_pytorch = bool(pytorchs_convolutions(function)[1])
        return 1.0 if is_pytorch == (winner == "PyTorch") else 3.0

    monkeypatch.setattr(_launch, "_choices", {})
    monkeypatch.setattr("voxconv._runtime.tuning._winners", {})
    monkeypatch.setattr("voxconv._backends.base.wall_clock", stopwatch)
    layer = build("wan21")[0].encoder.conv_in
    inputs = torch.randn(1, 3, 2, 6, 6), torch.randn(1, 3, 2, 6, 6)
    with torch.no_grad():
        expected = copy.deepcopy(layer).double()(*(x.double() for x in inputs))
        accelerate(layer, tune=True)(*inputs)
        timed.clear()
        result, left = pytorchs_convolutions(lambda: layer(*inputs))
    assert (bool(left), timed) == (winner == "PyTorch", [])
    assert distance(result, expected) < 1e-6
    assert ("faster when tuned" in report(layer)) == (winner == "PyTorch")


@pytest.mark.needs("emulator")
def test_tuning_under_autocast_times_kernels_that_take_the_float32_bias():
    layer = accelerate(nn.Conv3d(32, 32, 1), backend="emulator", tune=True)
    x = torch.randn(1, 32, 2, 4, 4).contiguous(memory_format=torch.channels_last_3d)
    with torch.autocast("cpu", torch.bfloat16):
        run(layer, x)
    assert "refused" not in report(layer)
    assert "not called" not in report(layer)


@pytest.mark.parametrize("allowed", [False, True])
def test_float32_on_cuda_follows_pytorchs_tf32_setting(allowed):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=allowed):
        assert [_launch.allows_tf32(device) for device in ("cuda", "cpu")] == [allowed, False]


def test_the_report_names_each_layer_its_kernel_and_what_was_left():
    model, x = build("dynunet")
    assert "not called yet" in report(accelerate(model))
    run(model, x)
    rows = {line.split()[0]: line for line in repr(report(model)).splitlines() if line}
    kernel = voxconv.plan(x, model.input_block.conv1.conv.weight, padding=(0, 1, 1)).kernel
    kind, calls, ran, milliseconds = rows["input_block.conv1.conv"].split()[1:]
    assert (kind, calls, ran) == ("Conv3d", "1", kernel)
    assert float(milliseconds) >= 0
    assert rows["upsamples.0.transp_conv.conv"].endswith("fused: norm")
    assert rows["upsamples.0.conv_block.conv1.conv"].endswith("fused: norm and join")
    assert "and 0 were left to PyTorch" in report(model)
    run(accelerate(model, fuse=False), x)
    assert "3 more layers are PyTorch's" in report(model)
    model = accelerate(nn.Sequential(nn.Conv3d(1, 1, 1), nn.Upsample(scale_factor=1.5), nn.Tanh()))
    run(model, x)
    assert "interpolate: there is no rule for it with these arguments" in report(model)
    assert "1 calls ran on voxconv, and 2 were left" in report(model)


def test_bad_arguments_change_nothing():
    model = nn.Conv3d(1, 1, 1)
    with pytest.raises(ValueError, match="backend must be one of"):
        accelerate(model, backend="tpu")
    with pytest.raises(TypeError, match=r"must be a torch.nn.Module.*Give its `.vae`"):
        accelerate(type("Pipeline", (), {"vae": model})())
    assert "not accelerated" in report(model)
