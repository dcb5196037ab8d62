"""What only the WebGPU back end has: adapters, their limits, and what stays on them."""

from types import SimpleNamespace

import numpy as np
import pytest

import voxconv
from helpers import (
    Arrays,
    assert_exact,
    assert_exact_in_each_family,
    assert_norm_close,
    assert_same,
    rounded_reference,
    run_command,
    run_python,
    specs,
)
from voxconv._backends import load_backend
from voxconv._backends.webgpu import adapter
from voxconv._tools.layers import layers

needs_webgpu = pytest.mark.needs("webgpu")


def cut_of(*arrays, **options):
    return voxconv.plan(*arrays, backend="webgpu", **options)._steps[0].work


@pytest.fixture
def watched(monkeypatch):
    """The size of each buffer that is bound, and each grid."""
    device, seen = adapter.open_device(), SimpleNamespace(sizes=[], grids=[])
    dispatch = device.dispatch

    def watch(pipeline, buffers, grid):
        seen.sizes += [buffer.size for buffer in buffers]
        seen.grids.append(grid)
        dispatch(pipeline, buffers, grid)

    monkeypatch.setattr(device, "dispatch", watch)
    return seen


@needs_webgpu
@pytest.mark.parametrize("mode", ["zeros", "replicate", "reflect", "circular"])
@pytest.mark.parametrize(("groups", "filters"), [(1, 70), (2, 40), (3, 9), (12, 132)])
@pytest.mark.parametrize("limits", [(2600, 65535), (1 << 20, 1)], ids=["bytes", "workgroups"])
def test_a_problem_past_the_limits_is_split(limits, groups, filters, mode, watched, monkeypatch):
    monkeypatch.setattr(adapter.open_device(), "limits", adapter.Limits(*limits))
    make = Arrays()
    arrays = make(2, 12, 3, 4, 5), make(filters, 12 // groups, 3, 2, 3), make(filters)
    options = {"padding": "causal", "padding_mode": mode, "groups": groups, "dilation": (1, 2, 1)}
    options["history"] = make(2, 12, int(mode in ("zeros", "replicate")), 4, 5)
    options["residual"] = make(2, filters, 3, 4, 5)
    assert cut_of(*arrays, **options).pieces > 1
    assert_exact_in_each_family("webgpu", *arrays, **options)
    assert max(watched.sizes) <= limits[0]
    assert max(map(max, watched.grids)) <= limits[1]


@needs_webgpu
@pytest.mark.parametrize("kind", ["layer", "group", "frames"])
@pytest.mark.parametrize("limits", [(700, 65535), (9000, 65535), (1 << 20, 1)], ids=str)
def test_a_norm_past_the_limits_is_split(limits, kind, watched, monkeypatch):
    monkeypatch.setattr(adapter.open_device(), "limits", adapter.Limits(*limits))
    make = Arrays(real=True)
    input, scale, shift = make(2, 6, 4, 6, 9) + 3, make(2, 6, 4, 6, 9), make(1, 3, 2, 2, 3)
    options = {"kind": "layer"} if kind == "layer" else {"kind": "group", "groups": 2}
    options |= {"per_frame": kind == "frames", "residual": make(input.shape)}
    assert_norm_close("webgpu", input, scale=scale, shift=shift, **options)
    assert max(watched.sizes) <= limits[0]
    assert max(map(max, watched.grids)) <= limits[1]
    with pytest.raises(ValueError, match="channels in a norm or a join, but there are 1,000"):
        voxconv.norm(make(1, 1000, 1, 1, 1), "rms", backend="webgpu")


@needs_webgpu
def test_an_input_past_the_adapters_real_binding_limit_is_split(watched):
    limit = adapter.open_device().limits.binding_bytes
    input = np.zeros((1, limit // 2**20 + 3, 128, 128, 16), np.float32)
    input[...] = (
        np.arange(input[..., :1].size, dtype=np.float32).reshape(*input.shape[:-1], 1) % 251
    )
    weight = np.eye(16, dtype=np.float32)[:1].reshape(1, 1, 1, 1, 16)
    assert_same(voxconv.conv3d(input, weight, layout="NDHWC", backend="webgpu"), input[..., :1])
    assert len(watched.grids) > 1


@needs_webgpu
def test_a_sum_longer_than_a_driver_lets_a_loop_run_is_whole():
    make = Arrays("float32")
    arrays = make(1, 2600, 3, 3, 4), make(5, 2600, 3, 3, 3), make(5)
    assert_exact_in_each_family("webgpu", *arrays, residual=make(1, 5, 1, 1, 2), activation="relu")


@needs_webgpu
def test_a_filter_that_no_buffer_holds_is_refused():
    make = specs("float32")
    with pytest.raises(ValueError, match="each has 100,000,000 weights"):
        cut_of(make(1, 100, 100, 100, 100), make(1, 100, 100, 100, 100))


def test_every_real_layer_fits_the_least_that_webgpu_guarantees(monkeypatch):
    limits = adapter.Limits(128 << 20, 65535)
    monkeypatch.setattr(load_backend("webgpu"), "target", lambda *_: limits)
    for layer in layers().values():
        cut = cut_of(**layer.arguments(layer.input, specs("float32")))
        assert cut.fits(limits), layer.name
        assert cut.kernel == ("tiled" if layer.groups == 1 and layer.out_channels > 8 else "direct")


@needs_webgpu
def test_pipelines_and_prepared_weights_stay_on_the_device(monkeypatch):
    make, device = Arrays(), adapter.open_device()
    weight, bias = make(16, 8, 3, 3, 3), make(16)
    op = voxconv.prepare(weight, bias, backend="webgpu")
    op(make(1, 8, 3, 3, 4))
    uploaded, upload = [], device.upload
    monkeypatch.setattr(device._device, "create_shader_module", None)
    monkeypatch.setattr(
        device, "upload", lambda array, **how: uploaded.append(array.size) or upload(array, **how)
    )
    input = make(1, 8, 4, 5, 6)
    assert_same(op(input), rounded_reference(input, weight, bias))
    assert weight.size not in uploaded
    assert_exact("webgpu", input, weight, bias)
    assert weight.size in uploaded


def test_a_real_gpu_is_preferred_and_the_user_may_choose():
    def fake(name, kind, api="Vulkan"):
        return SimpleNamespace(info={"device": name, "adapter_type": kind, "backend_type": api})

    software, built_in = fake("llvmpipe", "CPU"), fake("Intel Xe", "IntegratedGPU")
    card, through_gl = fake("Radeon", "DiscreteGPU"), fake("Radeon", "Unknown", "OpenGL")
    everything = [software, through_gl, built_in, card]
    assert [adapter.choose_adapter(everything[:n], "") for n in (1, 2, 3, 4)] == everything
    assert [
        adapter.choose_adapter(everything, name) for name in ("LLVM", "opengl", "intel", "radeon")
    ] == everything
    with pytest.raises(voxconv.BackendUnavailable, match="'llvmpipe through Vulkan'"):
        adapter.choose_adapter(everything, "apple")
    with pytest.raises(voxconv.BackendUnavailable, match="mesa-vulkan-drivers"):
        adapter.choose_adapter([], "")


@needs_webgpu
def test_info_and_bench_name_the_adapter_and_label_a_software_one():
    device = adapter.open_device()
    bench = "bench direct_tiny --backend webgpu --runs 1 --against none"
    for text in (run_command("info").out, run_command(*bench.split()).out):
        assert device.name in text
        assert ("a software adapter and not a GPU" in text) == device.is_software


@needs_webgpu
def test_a_forked_child_is_told_why_it_cannot_go_on():
    script = """
import os, signal, numpy as np, voxconv
x = np.ones((1, 1, 1, 1, 1), "f4")
voxconv.conv3d(x, x, backend="webgpu")
if os.fork() == 0:
    signal.alarm(60)
    try:
        voxconv.conv3d(x, x, backend="webgpu")
    except voxconv.BackendUnavailable as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    assert "'spawn'" in run_python("-c", script).stdout
