"""On a GPU a block runs on our kernels, or as our passes around PyTorch's convolution."""

import contextlib
import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import voxconv
from pytorch.models import (
    assert_as_accurate,
    build,
    distance,
    in_float64,
    left_to_pytorch,
    pytorchs_convolutions,
    run,
)
from voxconv._arrays import framework_of
from voxconv._backends import load_backend
from voxconv._backends.base import Context
from voxconv._backends.cuda.emulator import emulating
from voxconv._backends.cuda.models import MODELS
from voxconv._ops import Keywords, Operands
from voxconv._ops.normed import unpack
from voxconv._runtime.call import Call
from voxconv.torch import _choice, accelerate, report
from voxconv.torch._cudnn import Route
from voxconv.torch._report import rows_of

PLACES = [
    pytest.param(("emulator", "cpu"), id="emulator", marks=pytest.mark.needs("emulator")),
    pytest.param(
        ("cuda", "cuda"), id="cuda", marks=[pytest.mark.needs("cuda"), pytest.mark.hardware]
    ),
]


@pytest.fixture(autouse=True)
def with_nothing_chosen_and_no_tf32(monkeypatch):
    monkeypatch.setattr(_choice, "_choices", {})
    monkeypatch.setattr("voxconv._runtime.tuning._winners", {})
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def routes(model):
    return {row.ran for row in rows_of(model) if row.calls and "Conv" in row.kind}


def block(channels=64, dtype=torch.float16):
    conv = nn.Conv3d(channels, channels, (1, 1, 3), padding=(0, 0, 1))
    model = nn.Sequential(nn.GroupNorm(2, channels), nn.SiLU(), conv, nn.ReLU())
    return model.to(dtype), torch.randn(1, channels, 1, 2, 4).to(dtype)


@st.composite
def calls(draw):
    """Of integers, so that any element in a wrong place shows."""
    three = lambda each: draw(st.tuples(each, each, each))  # noqa: E731
    extents, upsample = three(st.integers(2, 4)), three(st.sampled_from([1, 1, 2, 3]))
    modes = three(st.sampled_from(["zeros", "replicate", "reflect", "circular"]))
    frames = draw(st.integers(0, 2)) * (modes[0] in ("zeros", "replicate"))
    sides = [
        st.integers(0, n - 1 if m == "reflect" else 5) for n, m in zip(extents, modes, strict=True)
    ]
    padding = [(draw(side), draw(side)) for side in sides]
    padding[0] = (max(padding[0][0], frames), padding[0][1])
    channels = draw(st.lists(st.sampled_from([1, 3, 8]), min_size=1, max_size=2))
    keywords = Keywords(
        three(st.integers(1, 2)), padding, padding_mode=modes, upsample=upsample,
        activation=draw(st.sampled_from([None, "relu"])), result_channels_last=draw(st.booleans()),
    )  # fmt: skip
    history = (2, sum(channels), frames, extents[1] * upsample[1], extents[2] * upsample[2])
    shapes = [(2, count, *extents) for count in channels], history if frames else None
    return keywords, *shapes, (4, sum(channels), *three(st.integers(1, 2))), draw(st.booleans())


@pytest.mark.parametrize("place", PLACES)
@settings(max_examples=60)
@given(calls())
def test_the_route_is_exact_for_any_join_upsampling_history_and_padding(place, call):
    keywords, parts, history, weight, has_terms = call

    def make(shape):
        return shape and torch.randint(-4, 5, tuple(shape), device=place[1]).float()

    input, weight, history = tuple(map(make, parts)), make(weight), make(history)
    names = "stride", "padding", "padding_mode", "upsample", "activation"
    options = {name: getattr(keywords, name) for name in names} | {"history": history}
    expected = voxconv.reference.conv3d(input, weight, **options)
    bias, residual = (make([4]), make(expected.shape)) if has_terms else (None, None)
    expected = voxconv.reference.conv3d(input, weight, bias, residual=residual, **options)

    operands = Operands(input, weight, bias, history, residual)
    keywords, operands = unpack(keywords._replace(backend=place[0]), operands)
    ours = Call(keywords.parse(), operands, Context(framework_of("input", operands.input)))
    route = Route(keywords, keywords.parse(), ours, load_backend(place[0]))
    result = route(operands, {name: each.data_ptr() for name, each in operands.items()})
    # cuDNN's Winograd and FFT algorithms are not exact.
    assert result.cpu().round().tolist() == expected.tolist()
    order = torch.channels_last_3d if keywords.result_channels_last else torch.contiguous_format
    assert result.is_contiguous(memory_format=order)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("name", "frames", "side"), [("wan21", 5, 8), ("hunyuan", 1, 8), ("dynunet", 8, 8)]
)
def test_a_model_matches_with_every_block_on_the_route(name, frames, side, place, monkeypatch):
    pytest.importorskip("diffusers"), pytest.importorskip("monai")
    monkeypatch.setattr(_choice, "rule_takes_cudnn", lambda keywords, _: keywords.convolves)
    original, x = build(name)
    x = x[:, :, :frames, :side, :side]
    model = accelerate(copy.deepcopy(original).to(place[1]), backend=place[0], tune=False)
    result, (norms, convolutions, paddings) = left_to_pytorch(lambda: run(model, x.to(place[1])))
    assert (norms, paddings) == (2 * (name == "hunyuan"), 0)
    alone = 2 * (name == "hunyuan")  # Its layers at the latent are called outside any block.
    assert f"In {convolutions - alone} of ours, cuDNN convolves" in report(model)
    assert routes(model) <= {"cuDNN", "PyTorch"}
    assert_as_accurate(result.cpu(), run(original, x), in_float64(original, x))


@pytest.fixture
def clock(monkeypatch):
    """A call takes a second if PyTorch convolves in it, and `ours` if not."""

    def stopwatch(function):
        stopwatch.readings += 1
        return 1.0 if pytorchs_convolutions(function)[1] else stopwatch.ours

    stopwatch.readings, stopwatch.ours = 0, 3.0
    for name in ("emulator", "cuda"):
        monkeypatch.setattr(load_backend(name), "stopwatch", lambda _: stopwatch, raising=False)
    return stopwatch


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("ours", [0.9, 1.1])
def test_the_faster_route_is_kept_and_named(ours, clock, place):
    clock.ours, (original, x) = ours, block(16)
    model = accelerate(copy.deepcopy(original).to(place[1]), backend=place[0], tune=True)
    run(model, x.to(place[1]))
    readings = clock.readings
    result, left = pytorchs_convolutions(lambda: run(model, x.to(place[1])))
    assert clock.readings == readings > 0
    assert bool(left) == (routes(model) == {"cuDNN"}) == (ours > 1)
    assert "fused: norm and activation" in report(model)
    assert_as_accurate(result.cpu(), run(original, x), in_float64(original, x))


@pytest.mark.needs("emulator")
def test_a_route_that_does_not_fit_in_memory_loses(clock, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Route, "__call__", fail)
    model, x = block(16)
    run(accelerate(model, backend="emulator", tune=True), x)
    assert routes(model).pop().startswith(("fused", "optimized"))


@contextlib.contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.needs("emulator")
@pytest.mark.parametrize(
    ("card", "channels", "dtype", "is_cudnn"),
    [
        ("h100", 64, torch.float16, True),
        ("b200", 64, torch.bfloat16, True),
        ("h100", 32, torch.float16, False),
        ("h100", 64, torch.float32, False),
        ("a100", 64, torch.float16, False),
        ("rtx5090", 64, torch.float16, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("why", ["tune=False", "deterministic"])
def test_without_timing_wide_layers_take_cudnn_on_capability_9_and_10(
    card, channels, dtype, is_cudnn, why, clock
):
    model, x = block(channels, dtype)
    clock.ours = 0.1 if is_cudnn else 3.0
    accelerate(model, backend="emulator", tune=why != "tune=False")
    with (
        emulating(MODELS[card]),
        deterministic() if why == "deterministic" else contextlib.nullcontext(),
    ):
        run(model, x)
    assert (clock.readings, routes(model) == {"cuDNN"}) == (0, is_cudnn)


@pytest.mark.needs("emulator")
def test_the_rule_does_not_take_a_cudnn_that_is_off():
    model, x = block()
    with emulating(MODELS["h100"]), torch.backends.cudnn.flags(enabled=False):
        run(accelerate(model, backend="emulator"), x)
    assert "cuDNN" not in report(model)


@pytest.mark.needs("emulator")
def test_by_the_rule_a_layer_with_nothing_fused_is_pytorchs_also_when_compiled():
    layer, x = accelerate(block()[0][2], backend="emulator"), block()[1]
    with emulating(MODELS["h100"]):
        for each in (layer, torch.compile(layer, backend="eager", fullgraph=True)):
            assert pytorchs_convolutions(lambda: run(each, x))[1]  # noqa: B023
    assert "cuDNN is the faster on wide layers" in report(layer)


@pytest.mark.parametrize("place", PLACES)
def test_a_tuned_kernel_is_not_given_a_bias_that_lies_otherwise(place, monkeypatch):
    """Only a stock kernel minds, so the clock favours those."""

    def fastest(contenders, _):
        return max(contenders, key=lambda name: name.startswith("optimized"))

    monkeypatch.setattr("voxconv._runtime.tuning.fastest", fastest)
    to = {"device": place[1], "dtype": torch.float16, "memory_format": torch.channels_last_3d}
    x, biases = torch.randn(1, 32, 2, 4, 4).to(**to), torch.randn(33).to(place[1]).half()
    for offset in (0, 1):
        layer = nn.Conv3d(32, 32, 1).to(**to)
        layer.bias.data = biases[offset : offset + 32]
        result = run(accelerate(layer, backend=place[0], tune=True), x)
        assert routes(layer).pop().startswith("optimized") == (offset == 0)
        assert voxconv.check(result, x, layer.weight, layer.bias)


@pytest.mark.needs("emulator")
@pytest.mark.parametrize("fuse", [False, True])
def test_float16_sums_reach_the_kernels_also_in_a_pickled_model(fuse):
    original = nn.Sequential(nn.Conv3d(128, 128, (1, 1, 3)), nn.ReLU()).half()
    x = torch.randn(1, 128, 1, 16, 18).half()
    model = accelerate(copy.deepcopy(original), backend="emulator", accumulate="float16", fuse=fuse)
    model = pickle.loads(pickle.dumps(model))
    with emulating(MODELS["rtx4090"]._replace(multiprocessors=1)):
        assert distance(run(model, x), in_float64(original, x)) < 2e-3
    assert "f16sums" in routes(model).pop()
    with pytest.raises(ValueError, match=r"accumulate must be one of.*'half'"):
        accelerate(model, accumulate="half")


@pytest.mark.needs("cuda")
@pytest.mark.hardware
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_captured_model_sees_new_input_on_replay(is_warm):
    original, x = block()
    model, input = accelerate(copy.deepcopy(original).cuda(), backend="cuda"), x.cuda() * 0
    F.conv3d(input, model[2].weight)  # cuDNN cannot make its handle during a capture.
    if is_warm:
        run(model, input)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = run(model, input)
    input.copy_(x)
    graph.replay()
    assert_as_accurate(result.cpu(), run(original, x), in_float64(original, x))


@pytest.mark.needs("cpu")
@pytest.mark.parametrize("winner", ["PyTorch", "voxconv"])
def test_on_the_cpu_tuning_keeps_the_faster_of_pytorch_and_voxconv(winner, monkeypatch):
    timed = []

    def stopwatch(function):
        timed.append(function)
        is_pytorch = bool(pytorchs_convolutions(function)[1])
        return 1.0 if is_pytorch == (winner == "PyTorch") else 3.0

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
