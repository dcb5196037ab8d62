"""What only a real GPU can show: frameworks' device arrays, streams, graphs and huge tensors."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import voxconv
from helpers import DTYPES, Arrays, assert_same, native_programs, rounded_reference, specs
from voxconv._arrays import to_numpy
from voxconv._backends.cuda.table import FAMILIES
from voxconv._tools.layers import layers

pytestmark = [pytest.mark.needs("cuda"), pytest.mark.hardware]

ORDERS = ("last", "contiguous")
OPTIONS = {"padding": "causal", "padding_mode": "replicate", "activation": "relu"}
BUSY_CYCLES = 200_000_000


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    yield torch
    torch.cuda.empty_cache()


def host_arrays(dtype="float16", order="last", channels=24):
    make = Arrays(dtype, order)
    return make(1, channels, 4, 20, 24), make(40, channels, 3, 3, 3), make(40)


def to_gpu(torch, arrays):
    return [
        torch.from_numpy(array.astype("f4")).to("cuda", getattr(torch, array.dtype.name))
        for array in arrays
    ]


def assert_right(result, arrays):
    assert_same(to_numpy("result", result), rounded_reference(*arrays, **OPTIONS))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", ORDERS)
def test_pytorch_tensors_stay_on_their_device(torch, dtype, order):
    arrays = host_arrays(dtype, order)
    tensors = to_gpu(torch, arrays)
    result = voxconv.conv3d(*tensors, **OPTIONS)
    assert result.device == tensors[0].device
    assert_right(result, arrays)
    assert_right(voxconv.prepare(*tensors[1:], tune=True, **OPTIONS)(tensors[0]), arrays)
    with ThreadPoolExecutor(1) as pool:
        assert_right(pool.submit(voxconv.conv3d, *tensors, **OPTIONS).result(), arrays)


@pytest.mark.parametrize("order", ORDERS)
def test_cupy_arrays_use_cupys_stream(order):
    cupy = pytest.importorskip("cupy")
    arrays = host_arrays(order=order)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        on_device = [cupy.asarray(np.ascontiguousarray(array)) for array in arrays]
        if order == "last":
            on_device[:2] = (
                cupy.moveaxis(cupy.moveaxis(a, 1, -1).copy(), -1, 1) for a in on_device[:2]
            )
        results = [voxconv.conv3d(*on_device, **OPTIONS)]
    results.append(voxconv.conv3d(*on_device, stream=stream, **OPTIONS))
    stream.synchronize()
    for result in results:
        assert isinstance(result, cupy.ndarray)
        assert_right(result, arrays)


@pytest.mark.parametrize("dtype", DTYPES)
def test_jax_arrays_give_a_jax_array_on_the_gpu(dtype):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    arrays = host_arrays(dtype)
    input, weight, bias = map(jax.numpy.asarray, arrays)
    result = voxconv.conv3d(input, weight, bias, **OPTIONS)
    assert result.device == input.device
    assert_right(result + 0, arrays)
    assert_right(voxconv.prepare(weight, bias, **OPTIONS)(input), arrays)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("explicit", [False, True], ids=["current", "explicit"])
def test_work_queues_behind_the_streams_own_and_the_host_does_not_wait(torch, order, explicit):
    arrays = host_arrays(order=order)
    source, weight, bias = to_gpu(torch, arrays)
    input, stream = torch.full_like(source, torch.nan), torch.cuda.Stream()

    def call():
        with torch.cuda.stream(None if explicit else stream):
            return voxconv.conv3d(
                input, weight, bias, stream=stream if explicit else None, **OPTIONS
            )

    call()  # Loading a kernel may synchronise.
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(BUSY_CYCLES)
        input.copy_(source)
    result = call()
    assert not stream.query()
    stream.synchronize()
    assert_right(result, arrays)


def test_another_stream_waits_for_a_prepared_operators_weights(torch):
    arrays = host_arrays(channels=3)
    input, weight, bias = to_gpu(torch, arrays)
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    voxconv.prepare(-weight, bias, **OPTIONS)(input)  # Loading a kernel may synchronise.
    torch.cuda.synchronize()
    with torch.cuda.stream(first):
        torch.cuda._sleep(BUSY_CYCLES)
        op = voxconv.prepare(weight, bias, **OPTIONS)
        op(input)
    result = op(input, stream=second)
    del op
    second.synchronize()
    assert_right(result, arrays)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("prepared", [False, True])
def test_a_captured_graph_sees_new_input_on_replay(torch, order, prepared):
    arrays = host_arrays(order=order, channels=12 if prepared else 24)
    source, weight, bias = to_gpu(torch, arrays)
    input = torch.zeros_like(source)
    op = voxconv.prepare(weight, bias, tune=True, **OPTIONS)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = op(input) if prepared else voxconv.conv3d(input, weight, bias, **OPTIONS)
    input.copy_(source)
    graph.replay()
    assert_right(result, arrays)


@pytest.mark.parametrize("order", ORDERS)
def test_a_captured_block_sees_new_input_on_replay(torch, order):
    make = Arrays("bfloat16", order, real=True)
    source, scale, weight = to_gpu(torch, [make(1, 32, 4, 20, 24), make(32), make(64, 16, 3, 3, 3)])
    input = torch.zeros_like(source)
    joined = input, voxconv.Normed(input, "group", scale, groups=8, activation="silu")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = voxconv.conv_transpose3d(joined, weight, stride=2)
    input.copy_(source)
    graph.replay()
    assert voxconv.check(result, joined, weight, stride=2, transposed=True)


def test_more_than_2_to_the_31_outputs_after_upsampling(torch):
    skip_without_memory(torch, 12 << 30)
    make = integers_on_gpu(torch, "last")
    input, weight = make((1, 256, 8, 360, 640)), make((256, 256, 1, 3, 3))
    result = voxconv.conv3d(input, weight, padding=(0, 1, 1), upsample=2)
    corner = voxconv.reference.conv3d(
        input[..., -1:, -2:, -2:], weight, padding=(0, 1, 1), upsample=2
    )
    found = to_numpy("result", result[..., -2:, -3:, -3:])
    assert_same(found, corner[..., 1:, 1:].astype(found.dtype))


def test_the_workspace_comes_from_pytorchs_allocator(torch):
    tensors = to_gpu(torch, host_arrays(order="contiguous"))
    out = voxconv.conv3d(*tensors, **OPTIONS)
    workspace = voxconv.plan(*tensors, **OPTIONS).workspace_bytes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    voxconv.conv3d(*tensors, out=out, **OPTIONS)
    assert torch.cuda.max_memory_allocated() - before >= workspace > 0
    assert torch.cuda.memory_allocated() == before


def integers_on_gpu(torch, order):
    def make(shape):
        last = order == "last" and len(shape) == 5
        memory_format = torch.channels_last_3d if last else torch.contiguous_format
        empty = torch.empty(shape, dtype=torch.float16, device="cuda", memory_format=memory_format)
        return empty.random_(-2, 3)

    return make


def skip_without_memory(torch, nbytes):
    if torch.cuda.mem_get_info()[0] < nbytes + (2 << 30):
        pytest.skip(f"needs {nbytes >> 30} GiB of GPU memory")


@pytest.mark.parametrize("order", ORDERS)
def test_a_tensor_of_more_than_2_to_the_32_elements(torch, order):
    skip_without_memory(torch, 18 << 30)
    make = integers_on_gpu(torch, order)
    input, weight = make((1, 32, 130, 1024, 1024)), make((32, 32, 1, 3, 3))
    result = voxconv.conv3d(input, weight, padding=(0, 1, 1))
    for frame in (0, 63, 64, 128, 129):
        expected = rounded_reference(
            to_numpy("input", input[:, :, frame : frame + 1, -9:]),
            to_numpy("weight", weight),
            padding=(0, (0, 1), 1),
        )
        assert_same(to_numpy("result", result[:, :, frame : frame + 1, -8:]), expected)


@pytest.mark.parametrize("name", layers())
def test_at_full_size_the_plans_for_this_card_and_a_99_kib_one_match_the_simple_kernel(torch, name):
    layer = layers()[name]
    small_card = voxconv.plan(**layer.arguments(layer.input, specs()), device="rtx4090")
    skip_without_memory(torch, small_card.cost.bytes_read + 3 * small_card.cost.bytes_written)
    arguments = layer.arguments(layer.input, integers_on_gpu(torch, "last"))
    result = voxconv.conv3d(**arguments)
    assert torch.equal(
        voxconv.conv3d(**arguments, kernel=small_card.kernel.partition("_splitk")[0]), result
    )
    # The simple kernel is slow, so it gets the last two filters only.
    if layer.groups == 1:
        arguments["weight"] = arguments["weight"][-2:]
        arguments["bias"] = arguments["bias"][-2:] if layer.bias else None
        result = result[:, -2:]
    assert torch.equal(voxconv.conv3d(**arguments, kernel="direct_simple"), result)


def test_the_standalone_example_is_right_on_the_gpu():
    result = subprocess.run(
        [native_programs() / "conv3d_bias_cuda"], capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (0, "0 of 4032 outputs are wrong\n"), result.stderr


def test_a_failed_launch_carries_cudas_own_message(monkeypatch):
    monkeypatch.setattr(FAMILIES["direct_channels_last"], "refusal", lambda *_: None)
    arrays = np.ones((1, 64, 9, 9, 9), "f2"), np.ones((4, 64, 9, 9, 9), "f2")
    with pytest.raises(voxconv.KernelError, match="cudaErrorInvalidValue: invalid argument"):
        voxconv.conv3d(*arrays, backend="cuda", kernel="direct_channels_last")
