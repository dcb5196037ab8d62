"""PyTorch, JAX and other DLPack arrays on the host."""

import tracemalloc

import numpy as np
import pytest

import voxconv
from helpers import DTYPES, Arrays, assert_same, rounded_reference, run_python
from voxconv._arrays import stream_handle, to_numpy


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax_on_the_host():
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        yield jax


def operands(dtype="float32", order="last"):
    make = Arrays(dtype, order)
    return make(2, 8, 3, 4, 5), make(8, 8, 2, 2, 2), make(8)


def as_tensors(torch, arrays):
    return [torch.from_numpy(a.astype("f4")).to(getattr(torch, a.dtype.name)) for a in arrays]


class Foreign:
    """A producer that offers nothing but DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)


class OldForeign(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", ["last", "contiguous"])
def test_tensors_give_a_tensor_in_their_memory_format(backend, torch, dtype, order):
    arrays = operands(dtype, order)
    result = voxconv.conv3d(*as_tensors(torch, arrays), stride=torch.Size([1]), backend=backend)
    wanted = torch.channels_last_3d if order == "last" else torch.contiguous_format
    assert result.is_contiguous(memory_format=wanted)
    assert_same(to_numpy("result", result), rounded_reference(*arrays))


def test_parameters_and_mixed_libraries_are_read(backend, torch):
    input, weight, bias = operands("float16")
    parameter = torch.nn.Parameter(torch.from_numpy(weight))
    result = voxconv.conv3d(input, parameter, bias, out_dtype=torch.float32, backend=backend)
    assert_same(result, rounded_reference(input, weight, bias, out_dtype="float32"))


def test_a_lazy_negation_is_honoured_in_an_input_and_in_out(backend, torch):
    input, weight, bias = operands()

    def lazily(array):
        tensor = torch.from_numpy(-array)
        return torch.complex(torch.zeros_like(tensor), tensor).conj().imag

    expected = rounded_reference(input, weight, bias)
    tensor, out = lazily(input), lazily(np.full_like(expected, np.nan))
    assert tensor.is_neg()
    assert voxconv.conv3d(tensor, weight, bias, out=out, backend=backend) is out
    assert_same(out.resolve_neg().numpy(), expected)


def test_tensors_without_dense_memory_are_refused(torch):
    input, weight, _ = as_tensors(torch, operands())
    with pytest.raises(TypeError, match="is on 'meta'"):
        voxconv.conv3d(input, weight.to("meta"))
    with pytest.raises(ValueError, match="input is on meta and weight on cpu"):
        voxconv.conv3d(input.to("meta"), weight)
    with pytest.raises(TypeError, match="must be dense"):
        voxconv.conv3d(input.to_sparse(), weight)
    with pytest.raises(MemoryError):
        voxconv.conv3d(input, weight, padding=5000)
    with pytest.raises(ValueError, match="no machine can address"):
        voxconv.conv3d(input[:0], weight, padding=10**7)
    with pytest.raises(TypeError, match="has no memory of its own"):
        torch.vmap(voxconv.prepare(weight))(input)
    with pytest.raises(TypeError, match="stride must be an integer"):
        voxconv.conv3d(input, weight, stride=torch.tensor(True))
    misaligned = torch.frombuffer(bytearray(4000), dtype=torch.float32, offset=1, count=960)
    with pytest.raises(ValueError, match="must start on a multiple of 4 bytes"):
        voxconv.conv3d(misaligned.view(input.shape), weight)
    freed = input.clone()[:, :, 1:]
    freed.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="has no memory of its own"):
        voxconv.conv3d(freed, weight)


def test_autograd_notices_that_out_was_overwritten(torch):
    input, weight, _ = as_tensors(torch, operands())
    out = torch.ones(2, 8, 2, 3, 4)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    voxconv.conv3d(input, weight, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert torch.equal(voxconv.conv3d(input, weight, out=torch.empty_like(out)), out)


@pytest.mark.parametrize("dtype", DTYPES)
def test_jax_arrays_give_a_fresh_jax_array(backend, jax_on_the_host, dtype):
    jax, arrays = jax_on_the_host, operands(dtype)
    input, weight, bias = map(jax.numpy.asarray, arrays)
    first = voxconv.conv3d(input, weight, bias, backend=backend)
    second = voxconv.conv3d(input, arrays[1], backend=backend)
    assert isinstance(first, jax.Array)
    assert_same(np.asarray(first), rounded_reference(*arrays))
    assert_same(np.asarray(second), rounded_reference(*arrays[:2]))


def test_jax_refuses_out_and_tracing(jax_on_the_host):
    jax = jax_on_the_host
    input, weight, _ = map(jax.numpy.asarray, operands())
    with pytest.raises(ValueError, match="read-only"):
        voxconv.conv3d(input, weight, out=jax.numpy.zeros((2, 8, 2, 3, 4)))
    with pytest.raises(TypeError, match=r"jax\.jit"):
        jax.jit(voxconv.conv3d)(input, weight)


@pytest.mark.parametrize("producer", [Foreign, OldForeign])
def test_any_dlpack_producer_works_with_out(backend, torch, producer):
    arrays = operands("bfloat16")
    given = [producer(tensor) for tensor in as_tensors(torch, arrays)]
    out = producer(torch.full((2, 8, 2, 3, 4), torch.nan, dtype=torch.bfloat16))
    assert voxconv.conv3d(*given, out=out, backend=backend) is out
    assert_same(to_numpy("out", out), rounded_reference(*arrays))
    assert voxconv.check(out, *given)
    with pytest.raises(TypeError, match="Pass the array to write to as `out`"):
        voxconv.conv3d(*given, backend=backend)


def test_a_read_only_dlpack_array_is_read_but_not_written():
    input, weight, _ = operands()
    out = rounded_reference(input, weight)
    input.flags.writeable = out.flags.writeable = False
    assert_same(voxconv.conv3d(input, Foreign(weight)), out)
    with pytest.raises(ValueError, match="read-only"):
        voxconv.conv3d(Foreign(input), weight, out=Foreign(out))


@pytest.mark.needs("cpu")
@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_a_strided_input_is_not_copied(wrap):
    input = np.zeros((1, 8, 32, 128, 256), np.float32)[..., ::2]
    out = np.empty((1, 1, 32, 128, 128), np.float32)
    weight = np.ones((1, 8, 3, 3, 3), np.float32)
    voxconv.conv3d(input[..., :3, :3, :3], weight)
    tracemalloc.start()
    voxconv.conv3d(wrap(input), weight, padding=1, out=out)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < out.nbytes / 4


def test_streams_of_each_library_give_their_handle():
    bindings = pytest.importorskip("cuda.bindings.driver")
    streams = [
        77,
        bindings.CUstream(77),
        type("TorchStream", (), {"cuda_stream": 77})(),
        type("AcceleratorStream", (), {"native_handle": 77})(),
        type("CupyStream", (), {"ptr": 77})(),
        type("CoreStream", (), {"__cuda_stream__": lambda self: (0, 77)})(),
    ]
    assert [stream_handle(stream) for stream in streams] == [77] * len(streams)


def test_importing_voxconv_and_checking_load_no_framework_or_compiled_module():
    script = """
import sys, numpy as np, voxconv
x = np.ones((1, 1, 1, 1, 1), "f4")
assert voxconv.check(x, x, x)
spec = voxconv.Spec((1, 8, 4, 4, 4), "float16")
assert voxconv.plan(spec, spec, device="a100").kernel
heavy = "torch jax cupy cuda.bindings typer voxconv._cpu voxconv._cuda voxconv._emulator"
print([name for name in heavy.split() if name in sys.modules])
"""
    result = run_python("-c", script)
    assert result.stdout.strip() == "[]", result.stderr
