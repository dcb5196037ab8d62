"""PyTorch's own samples and error inputs. docs/pytorch.md lists the differences."""

import pytest
import torch

import voxconv


@pytest.fixture(scope="module")
def opinfos():
    pytest.importorskip("expecttest")
    # Importing these would freeze PyTorch's global flags for all later tests.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends, "disable_global_flags", lambda: None)
        from torch.testing._internal.common_methods_invocations import op_db

    return {op.name.removeprefix("nn.functional."): op for op in op_db}


@pytest.fixture
def opinfo(opinfos):
    return opinfos["conv3d"]


def samples_of(opinfo, dtype, at_least):
    samples = list(opinfo.sample_inputs("cpu", dtype))
    assert len(samples) >= at_least
    return *samples, *(sample.noncontiguous() for sample in samples)


def in_float64(opinfo, sample):
    wide = sample.transform(lambda a: a.double() if isinstance(a, torch.Tensor) else a)
    return opinfo(wide.input, *wide.args, **wide.kwargs)


def assert_judged_by_pytorch(report, result, expected):
    """`check` has passed it, against a reference that is PyTorch's in float64."""
    assert report.ok, report
    assert float((result - expected).abs().max()) == pytest.approx(report.max_error, abs=1e-9)


each_dtype = pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str
)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@each_dtype
def test_every_sample_gives_pytorchs_result(backend, opinfo, dtype):
    for sample in samples_of(opinfo, dtype, 20):
        arrays = sample.input, *sample.args
        result = voxconv.conv3d(*arrays, **sample.kwargs, backend=backend)
        report = voxconv.check(result, *arrays, **sample.kwargs)
        assert_judged_by_pytorch(report, result, in_float64(opinfo, sample))


@each_dtype
def test_so_does_every_transposed_sample(backend, opinfos, dtype):
    opinfo = opinfos["conv_transpose3d"]
    for sample in samples_of(opinfo, dtype, 10):
        arrays = sample.input, *sample.args
        result = voxconv.conv_transpose3d(*arrays, **sample.kwargs, backend=backend)
        report = voxconv.check(result, *arrays, **sample.kwargs, transposed=True)
        assert_judged_by_pytorch(report, result, in_float64(opinfo, sample))


def as_our_norm(name, sample):
    """None for a sample with running statistics, which is a batch norm."""
    named = {"eps": 1e-5, **sample.kwargs}
    if name == "group_norm":
        options = {
            "kind": "group",
            "groups": sample.args[0] if sample.args else named["num_groups"],
        }
    elif named.get("use_input_stats", True):
        options = {"kind": "instance"}
    else:
        return None
    return options | {"scale": named.get("weight"), "shift": named.get("bias"), "eps": named["eps"]}


@each_dtype
@pytest.mark.parametrize("name", ["group_norm", "instance_norm"])
def test_so_does_every_sample_of_a_norm_as_five_axes(backend, opinfos, name, dtype):
    ran = 0
    for sample in samples_of(opinfos[name], dtype, 6):
        x, options = sample.input, as_our_norm(name, sample)
        if options is None or options["eps"] < 0 or x.numel() == 0:
            continue
        x = x.flatten(4) if x.dim() > 5 else x[(..., *[None] * (5 - x.dim()))]
        result = voxconv.norm(x, **options, backend=backend)
        report = voxconv.check(result, voxconv.Normed(x, **options))
        assert_judged_by_pytorch(report, result, in_float64(opinfos[name], sample).reshape(x.shape))
        ran += 1
    assert ran >= 8


def test_every_error_input_is_refused_and_not_only_for_being_float64(backend, opinfo):
    errors = list(opinfo.error_inputs("cpu"))
    assert len(errors) >= 10
    for error in errors:
        sample = error.sample_input
        arrays = [
            a.float() if a.dtype == torch.float64 else a for a in (sample.input, *sample.args)
        ]
        kind = TypeError if "should be the same" in error.error_regex else ValueError
        with pytest.raises(kind):
            voxconv.conv3d(*arrays, **sample.kwargs, backend=backend)


def test_the_dtypes_that_only_pytorch_takes_are_refused_with_the_way_out(opinfo):
    others = opinfo.supported_dtypes("cpu") - {torch.float16, torch.bfloat16, torch.float32}
    assert torch.float64 in others
    for dtype in others:
        sample = next(iter(opinfo.sample_inputs("cpu", dtype)))
        with pytest.raises(TypeError, match=r"\.float\(\)"):
            voxconv.conv3d(sample.input, *sample.args, **sample.kwargs)
