"""How an accelerated model behaves: its settings, copies, report and way back."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import voxconv
from helpers import run_python
from pytorch.models import (
    assert_runs_on_voxconv,
    build,
    pytorchs_convolutions,
    run,
)
from voxconv.torch import accelerate, report, restore

pytest.importorskip("diffusers")
pytestmark = pytest.mark.needs("cpu")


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
