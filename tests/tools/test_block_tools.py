"""The reference, the checker and the commands, on norms, joins, upsampling and transposition."""

import numpy as np
import pytest

import voxconv
from helpers import DTYPES, Arrays, rounded_reference, run_command, specs
from voxconv import Normed, reference
from voxconv._tools.layers import layers

torch = pytest.importorskip("torch")
F = torch.nn.functional

KINDS = {
    "rms": lambda x: F.rms_norm(x.movedim(1, -1), x.shape[1:2], eps=0.01).movedim(-1, 1),
    "l2": lambda x: F.normalize(x, dim=1, eps=0.01),
    "layer": lambda x: F.layer_norm(x.movedim(1, -1), x.shape[1:2], eps=0.01).movedim(-1, 1),
    "group": lambda x: F.group_norm(x, 2, eps=0.01),
    "instance": lambda x: F.instance_norm(x, eps=0.01),
}


def options_of(kind):
    return {"kind": kind, "groups": 2 if kind == "group" else None, "eps": 0.01}


def normal(*shape, dtype=torch.float64, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def assert_agrees(actual, expected):
    np.testing.assert_allclose(actual, expected.numpy(), rtol=1e-11, atol=1e-11, strict=True)


@pytest.mark.parametrize("per_frame", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_the_reference_norm_is_pytorchs(kind, per_frame):
    x, residual = normal(2, 6, 4, 3, 4), normal(2, 6, 4, 3, 4, seed=1)
    x[0, :, 0, 0, 0] *= 1e-3
    scale, shift = normal(2, 6, 2, 1, 2), normal(2, 6)
    y = torch.cat([*map(KINDS[kind], x.split(1 if per_frame else 4, dim=2))], dim=2)
    y = F.silu(y * F.interpolate(scale, x.shape[2:]) + shift[..., None, None, None] + residual)
    options = options_of(kind) | {"per_frame": per_frame, "shift": shift, "activation": "silu"}
    assert_agrees(reference.norm(x, scale=scale, residual=residual, **options), y)
    x, scale, residual, y = (each.movedim(1, -1) for each in (x, scale, residual, y))
    assert_agrees(reference.norm(x, scale=scale, residual=residual, layout="NDHWC", **options), y)


def test_the_reference_normalises_joins_upsamples_adds_the_history_and_pads_in_that_order():
    first, second, history = normal(1, 2, 2, 3, 2), normal(1, 4, 2, 3, 2), normal(1, 6, 1, 9, 4)
    weight = normal(3, 6, 3, 3, 3)
    x = torch.cat([first, F.relu(KINDS["group"](second))], dim=1)
    x = torch.cat([history, F.interpolate(x, scale_factor=(2, 3, 2))], dim=2)
    input = first, Normed(second, **options_of("group"), activation="relu")
    result = reference.conv3d(input, weight, padding="causal", history=history, upsample=(2, 3, 2))
    assert_agrees(result, F.conv3d(F.pad(x, (1, 1, 1, 1, 1, 0)), weight))


def test_the_reference_transposes_as_pytorch_does():
    x, weight, bias = normal(2, 4, 2, 3, 4), normal(4, 3, 3, 2, 3), normal(6)
    geometry = (2, 3, 2), (1, 0, 2), (1, 2, 0), 2, (1, 1, 2)
    expected = F.conv_transpose3d(x, weight, bias, *geometry)
    assert_agrees(reference.conv_transpose3d(x, weight, bias, *geometry), expected)
    x, weight = x.movedim(1, -1), weight.movedim(1, -1)
    result = reference.conv_transpose3d(x, weight, bias, *geometry, layout="NDHWC")
    assert_agrees(result, expected.movedim(1, -1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_pytorchs_separate_steps_are_accepted_and_small_mistakes_are_not(kind, dtype):
    dtype = getattr(torch, dtype)
    x = (normal(2, 32, 3, 4, 5) + 0.5).to(dtype)
    scale, shift, weight = (normal(*s, dtype=dtype, seed=1) for s in ([32], [32], [8, 32, 3, 3, 3]))

    def steps(y):
        return F.silu(y * scale[:, None, None, None] + shift[:, None, None, None])

    def convolved(y):
        return F.conv3d(y.float(), weight.float(), padding=1).to(dtype)

    normed = Normed(x, scale=scale, shift=shift, activation="silu", **options_of(kind))
    right = KINDS[kind](x)
    assert (report := voxconv.check(steps(right), normed)), report
    assert (report := voxconv.check(convolved(steps(right)), normed, weight, padding=1)), report
    others = [function(x) for name, function in KINDS.items() if name != kind]
    for wrong in map(steps, others):
        assert not voxconv.check(wrong, normed)
        assert not voxconv.check(convolved(wrong), normed, weight, padding=1)
    assert not voxconv.check(steps(right * 1.03), normed)
    padded_first = F.conv3d(steps(F.pad(right, [1] * 6)).float(), weight.float()).to(dtype)
    assert "only on the borders" in str(voxconv.check(padded_first, normed, weight, padding=1))


def test_an_unbiased_variance_and_one_that_cancels_are_rejected():
    x = normal(1, 2, 8, 16, 16, dtype=torch.float32)
    over = {"dim": (2, 3, 4), "keepdim": True}
    unbiased = (x - x.mean(**over)) / (x.var(**over) + 1e-5).sqrt()
    assert not voxconv.check(unbiased, Normed(x, "instance"))
    x = 1000 + 0.1 * x
    cancelled = (x - x.mean(**over)) / ((x * x).mean(**over) - x.mean(**over) ** 2 + 1e-5).sqrt()
    assert not voxconv.check(cancelled, Normed(x, "instance"))
    assert voxconv.check(F.group_norm(x, 2), Normed(x, "instance"))


def test_a_large_constant_does_not_excuse_everything_after_its_norm():
    x, shift = torch.full((1, 16, 4, 8, 8), 1000.0), normal(16, dtype=torch.float32)
    normed, weight = Normed(x, "instance", None, shift), normal(8, 16, 3, 3, 3, dtype=x.dtype) / 20
    right = F.conv3d(F.group_norm(x, 16, torch.ones(16), shift), weight)
    assert voxconv.check(right, normed, weight)
    assert not voxconv.check(0 * right, normed, weight)


def test_the_reference_refuses_a_result_that_no_machine_could_hold():
    with pytest.raises(ValueError, match="no machine can address"):
        reference.conv3d(normal(1, 1, 2, 2, 2), normal(1, 1, 1, 1, 1), upsample=10**6)


def test_a_norm_is_checked_in_boxes_and_by_sample(monkeypatch):
    for module in ("norms", "boxes"):
        monkeypatch.setattr(f"voxconv._tools.checker.{module}.MAX_ELEMENTS", 50)
    x = normal(2, 4, 3, 5, 7)
    for per_frame in (False, True):
        y = reference.norm(x, "group", groups=2, per_frame=per_frame)
        normed = Normed(x, "group", groups=2, per_frame=per_frame)
        assert voxconv.check(y, normed).max_error < 1e-14
        y[1, 2, 2, 4, 6] += 0.01
        assert "output[1, 2, 2, 4, 6] is" in str(voxconv.check(y, normed, sample=8))


def test_known_mistakes_are_named_in_a_transposed_convolution():
    make = Arrays("float32", real=True)
    x, weight, bias = make(1, 4, 3, 3, 3), make(4, 2, 3, 3, 3), make(4)
    options = {"stride": 2, "groups": 2, "transposed": True, "padding": 1}

    def diagnosis(*arrays, **changes):
        wrong = rounded_reference(x, *arrays, **options | changes)
        return str(voxconv.check(wrong, x, weight, bias, **options))

    assert "bias-dropped" in diagnosis(weight)
    assert "filter-flipped" in diagnosis(weight[:, :, ::-1, ::-1, ::-1], bias)
    assert "(0, 0, 0) in front, and not (1, 1, 1)" in diagnosis(weight, bias, padding=[(0, 2)] * 3)


@pytest.mark.needs("cpu")
def test_the_cost_of_each():
    make = specs("float16")
    x, size = make(2, 8, 3, 4, 5), 2 * 8 * 3 * 4 * 5
    cost = voxconv.plan(Normed(x, "instance", make(8)), residual=x).cost
    assert (cost.ops, cost.bytes_read, cost.bytes_written) == (6 * size, 4 * size + 16, 2 * size)
    assert cost.units == "scalar"
    cost = voxconv.plan(x, make(8, 3, 2, 2, 2), stride=2, transposed=True).cost
    assert (cost.ops, cost.bytes_written) == (2 * size * 3 * 8, 2 * 2 * 3 * 6 * 8 * 10)
    cost = voxconv.plan((x, x), make(1, 16, 1, 1, 1), upsample=2).cost
    assert (cost.ops, cost.bytes_read) == (size * 31, 4 * size + 32)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make = Arrays("float32", "contiguous", real=True)
    arrays = {
        "a": make(1, 2, 2, 3, 4),
        "b": make(1, 4, 2, 3, 4),
        "g": make(4),
        "w": make(6, 6, 1, 3, 3),
    }
    for name, array in arrays.items():
        np.save(name, array)
        array.tofile(f"{name}.bin")
    return arrays.values()


def test_check_takes_a_norm_a_join_an_upsampling_and_a_transposition(files):
    a, b, g, w = files
    normed = Normed(b, "group", None, g, groups=2, eps=0.5, activation="relu")
    joined = "--input a.npy --join b.npy --weight w.npy"
    parts = "--norm none --norm GROUP:2 --shift none --shift g.npy --eps 0.5"
    cases = {
        "--input b.npy --norm instance --per-frame --scale g.npy --residual b.npy "
        "--activation silu": (
            reference.norm(b, "instance", g, per_frame=True, residual=b, activation="silu")
        ),
        f"{joined} {parts} --norm-activation none --norm-activation relu --upsample 1,2,2": (
            reference.conv3d((a, normed), w, upsample=(1, 2, 2))
        ),
        f"{joined} --transposed --stride 2 --output-padding 1,0,0": (
            reference.conv_transpose3d((a, b), w, None, 2, 0, (1, 0, 0))
        ),
        "--input b.bin --input-shape 1,4,2,3,4 --join a.bin --join-shape 1,2,2,3,4 --dtype float32 "
        "--weight w.npy --norm rms --norm none --scale g.bin --scale none": (
            reference.conv3d((Normed(b, "rms", g), a), w)
        ),
    }
    for flags, right in cases.items():
        for factor, status in ((1, 0), (1.001, 1)):
            np.save("y", np.float32(right * factor))
            finished = run_command("check", "--output", "y.npy", *flags.split())
            assert finished.status == status, finished


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("check", "--weight is needed"),
        ("check --norm rms --join a.npy", "--weight is needed"),
        ("check --norm group", "as in group:32"),
        ("check --norm rms:2", "as in group:32"),
        ("check --norm rms --norm l2", "--norm is given 2 times, for 1 parts"),
        ("check --norm rms --stride 2", "takes no stride"),
        ("check --weight w.npy --scale g.npy", "need their part's --norm"),
        ("check --weight w.npy --per-frame", "need a --norm"),
        ("check --weight w.npy --eps 0.1", "need a --norm"),
        ("check --weight w.npy --upsample 1.5", "--upsample is whole numbers"),
        ("plan --input-shape 1,4,2,2,2 --per-frame", "needs --norm"),
        ("plan --input-shape 1,4,2,2,2 --norm rms --upsample 2", "--weight-shape"),
        ("plan --input-shape 1,4,2,2 --norm rms", "N,C,D,H,W"),
        ("plan --input-shape 1,4,2,2,2 --weight-shape 2,4,1,1,1 --transposed", "C,K/groups"),
        ("plan --input-shape 1,4,2,2,2 --weight-shape 2,4,1,1,1 --joined-channels 4", "0 to 3"),
        ("plan block_wan21_norm96 --norm rms", "has its own shapes"),
    ],
)
def test_bad_flags_are_refused(files, command, message):
    extra = ["--input", "b.npy", "--output", "b.npy"] * command.startswith("check")
    status, _, err = run_command(*command.split(), *extra)
    assert (status, message in " ".join(err.split())) == (2, True), err


@pytest.mark.parametrize("name", layers("blocks"))
def test_plan_shows_a_real_blocks_steps(name):
    report = run_command("plan", name, "--device", "a100", "--dtype", "float16", "--json").json
    assert report["steps"][-1].startswith(
        "convolve" if layers("blocks")[name].out_channels else "norm"
    )
    assert report["floor_seconds"] > 0


@pytest.mark.needs("cpu")
@pytest.mark.parametrize(
    "flags",
    [
        "--norm l2 --activation silu",
        "--norm rms --residual --dtype bfloat16",
        "--norm layer --contiguous",
        "--norm instance --per-frame",
        "--norm group:2 --norm-activation relu --weight-shape 4,8,3,3,3 --joined-channels 2",
        "--weight-shape 4,8,3,3,3 --upsample 1,2,2 --padding causal --history-frames 1",
        "--weight-shape 8,3,3,2,3 --transposed --stride 2 --groups 2 --padding 1,0:1,2:0",
    ],
)
def test_bench_has_pytorch_do_the_same_whole_job(flags):
    finished = run_command(
        "bench", "--input-shape", "2,8,4,6,6", *flags.split(), "--runs=1", "--json"
    )
    (row,) = finished.json["results"]
    assert (finished.status, row["notes"], set(row["ratios"])) == (0, [], {"pytorch"}), finished


def test_the_blocks_are_a_set_of_their_own():
    from voxconv._tools.cli.flags import _matching

    assert [layer.name for layer in _matching("*")] == list(layers())
    assert [layer.name for layer in _matching("block*")] == list(layers("blocks"))
