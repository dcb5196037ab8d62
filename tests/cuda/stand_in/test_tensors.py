"""PyTorch's tensors on the `cuda` back end. They are the CPU's, and pose as a GPU's."""

import copy
import warnings
from functools import partial

import pytest

import voxconv
from stand_in.driver import capturing, take_journal, tensors_posing_as
from voxconv._runtime import path, tuning

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.needs("cuda")

from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

from voxconv.torch import _choice, _eligibility, accelerate, report  # noqa: E402

STREAM, OTHER_STREAM = 0x1000, 0x2000
A100, T4 = 0, 2


@pytest.fixture
def streams(monkeypatch):
    monkeypatch.setattr(tuning, "_winners", {})
    with tensors_posing_as(A100) as streams, torch.no_grad():
        yield streams


def integers(*shape):
    return torch.randint(-4, 5, shape).half()


def block():
    conv = torch.nn.Conv3d(8, 8, (1, 1, 3), padding=(0, 0, 1), padding_mode="replicate")
    model = torch.nn.Sequential(torch.nn.GroupNorm(2, 8), torch.nn.SiLU(), conv)
    return model.half(), torch.randn(1, 8, 1, 2, 4).half()


def is_timed(function):
    take_journal()
    function()
    return "cuEventSynchronize" in take_journal()


@pytest.mark.parametrize("prepared", [False, True])
def test_a_repeated_call_is_not_checked_again_and_follows_the_stream(
    prepared, streams, monkeypatch
):
    weight = integers(8, 3, 2, 2, 2)
    op = voxconv.prepare(weight) if prepared else lambda x, **how: voxconv.conv3d(x, weight, **how)
    for how in ({}, {"stream": STREAM}, {"out": integers(1, 8, 1, 2, 3)}):
        op(integers(1, 3, 2, 3, 4), **how)
    monkeypatch.setattr(path, "Call", None)
    streams.append(OTHER_STREAM)
    for how, stream in (({}, OTHER_STREAM), ({"stream": 7}, 7), (how, OTHER_STREAM)):  # noqa: B020
        take_journal()
        result = op(x := integers(1, 3, 2, 3, 4), **how)
        assert {line for line in take_journal() if "launch" in line} == {f"launch {stream}"}
        assert torch.equal(result.float(), torch.conv3d(x.float(), weight.float()))


def test_by_default_a_shape_is_timed_once_and_never_during_a_capture(streams):
    original, x = block()
    model = accelerate(copy.deepcopy(original), backend="cuda")
    streams.append(STREAM)
    with capturing(STREAM):
        assert not is_timed(lambda: model(x))
    assert [is_timed(lambda: model(x)) for _ in range(2)] == [True, False]
    torch.testing.assert_close(model(x), original(x), atol=4e-3, rtol=0)
    assert not is_timed(lambda: accelerate(model, backend="cuda", tune=False)(x[..., :3]))


def test_a_timed_choice_is_not_used_under_deterministic_algorithms(streams, monkeypatch):
    monkeypatch.setattr(tuning, "fastest", lambda contenders, _: [*contenders][-1])
    model, x = block()
    accelerate(model, backend="cuda")(x)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        model(x), model(x)
    assert "3 calls ran on voxconv" in report(model)
    assert "In 1 of ours, cuDNN convolves" in report(model)


def test_the_operators_casts_and_its_copy_are_on_the_given_stream(streams):
    seen = []

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            seen.append((function.__name__.partition(".")[0], streams[-1]))
            return function(*arguments, **(keywords or {}))

    x, weight = integers(1, 8, 2, 2, 2).float(), integers(8, 8, 1, 1, 1).float()
    out = torch.empty(1, 8, 2, 2, 2, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16), Noting():
        voxconv.conv3d(x, weight, out=out, stream=STREAM)
    assert seen == [(name, STREAM) for name in ("_to_copy", "_to_copy", "conv3d", "copy_")]
    assert torch.equal(out.float(), torch.conv3d(x, weight))


@pytest.mark.parametrize("order", [(A100, T4), (T4, A100)])
def test_each_gpu_is_judged_by_itself_and_an_old_one_is_named_once(order):
    _eligibility._why_not_with.cache_clear()
    (original, x), reports = block(), {}
    with warnings.catch_warnings(record=True) as caught, torch.no_grad():
        warnings.simplefilter("always")
        for ordinal in order:
            model = accelerate(copy.deepcopy(original), tune=False)
            with tensors_posing_as(ordinal):
                for _ in range(2):
                    torch.testing.assert_close(model(x), original(x), atol=4e-3, rtol=0)
            reports[ordinal] = report(model)
    assert "and 0 were left to PyTorch" in reports[A100]
    assert "0 calls ran on voxconv" in reports[T4]
    (warning,) = caught
    assert "leaves cuda:2 to PyTorch" in str(warning.message)
    assert "Stand-in T4, has 7.5" in str(warning.message)


@pytest.mark.parametrize(
    ("enabled", "allowed", "matmul", "uses_tf32"),
    [
        (True, True, "ieee", True),
        (True, False, "tf32", False),
        (False, True, "ieee", False),
        (False, False, "tf32", True),
    ],
)
def test_tf32_is_used_only_where_pytorch_would(
    enabled, allowed, matmul, uses_tf32, streams, request
):
    settings = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, settings, "fp32_precision", settings.fp32_precision))
    settings.fp32_precision = matmul
    layer = accelerate(torch.nn.Conv3d(64, 32, 1), tune=False)
    with torch.backends.cudnn.flags(enabled=enabled, allow_tf32=allowed):
        layer(torch.ones(1, 64, 1, 2, 2))
    assert [choice.keywords.fast_math for choice in _choice._choices.values()] == [uses_tf32]
