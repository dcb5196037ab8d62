"""Norms, joins, upsampling and transposition as PyTorch operators."""

import io

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import voxconv
import voxconv.torch
from voxconv import Normed

pytestmark = pytest.mark.needs("cpu")

OPERATORS = torch.ops.voxconv.norm, torch.ops.voxconv.conv3d_block


def last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last_3d)


class Recorder(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function in OPERATORS:
            self.call = function.default, arguments
        return function(*arguments, **keywords or {})


def volume(channels=4, **keywords):
    return torch.randn(2, channels, 3, 4, 5, **keywords)


CALLS = {
    "norm": lambda: voxconv.norm(volume(), "rms"),
    "whole norm": lambda: voxconv.norm(
        last(volume(dtype=torch.bfloat16)),
        "group",
        torch.randn(4),
        torch.randn(2, 2, 3, 2, 1),
        groups=2,
        per_frame=True,
        eps=0.1,
        residual=volume(dtype=torch.bfloat16),
        activation=("leaky_relu", 0.5),
    ),
    "one sample": lambda: voxconv.norm(volume()[0], "instance", layout="NDHWC"),
    "join": lambda: voxconv.conv3d((volume(), last(volume(2))), torch.randn(3, 6, 1, 2, 2)),
    "normed": lambda: voxconv.conv3d(
        (volume(), Normed(volume(), "group", None, torch.randn(4), groups=2, activation="silu")),
        torch.randn(3, 8, 3, 3, 3),
        padding="causal",
        history=torch.randn(2, 8, 1, 8, 15),
        upsample=(1, 2, 3),
    ),
    "transposed": lambda: voxconv.conv_transpose3d(
        volume(), torch.randn(4, 3, 3, 2, 3), torch.randn(6), (2, 3, 2), (1, 0, 2), (1, 2, 0), 2
    ),
    "transposed NDHWC": lambda: voxconv.conv_transpose3d(
        volume()[0], torch.randn(5, 2, 2, 2, 7), stride=2, layout="NDHWC"
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_passes_opcheck_and_gives_what_the_eager_call_gives(name):
    torch.manual_seed(0)
    eager = CALLS[name]()
    torch.manual_seed(0)
    with Recorder() as recorder:
        dispatched = CALLS[name]()
    assert torch.equal(dispatched, eager)
    assert dispatched.stride() == eager.stride()
    assert set(torch.library.opcheck(*recorder.call).values()) == {"SUCCESS"}


class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Parameter(torch.randn(6, 4, 2, 2, 2))
        self.weight = torch.nn.Parameter(torch.randn(6, 10, 3, 3, 3) / 16)
        self.scale = torch.nn.Parameter(torch.randn(6))

    def forward(self, x):
        up = voxconv.conv_transpose3d(x, self.up, stride=2)
        skip = voxconv.conv3d(x, self.weight[:, :6], padding=1, upsample=2)
        normed = Normed(skip, "instance", self.scale, activation=("leaky_relu", 0.2))
        y = voxconv.conv3d((up, normed), self.weight, padding=1)
        return voxconv.norm(
            y, "group", None, self.scale, groups=3, residual=skip, activation="silu"
        )

    def in_pytorch(self, x):
        up = F.conv_transpose3d(x, self.up, stride=2)
        skip = F.conv3d(F.interpolate(x, scale_factor=2), self.weight[:, :6], padding=1)
        normed = F.leaky_relu(F.instance_norm(skip, weight=self.scale), 0.2)
        y = F.conv3d(torch.cat([up, normed], dim=1), self.weight, padding=1)
        return F.silu(F.group_norm(y, 3) + self.scale[:, None, None, None] + skip)


@torch.no_grad()
def test_a_block_gives_pytorchs_result():
    model, x = Decoder(), volume(6)
    result = model(x)
    torch.testing.assert_close(
        result, model.double().in_pytorch(x.double()).float(), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_it_compiles_whole_and_once_for_all_sizes(backend):
    model = Decoder()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for index, sizes in enumerate([(3, 6, 4, 5, 7), (4, 6, 2, 9, 3)]):
        x = torch.randn(sizes)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            result = compiled(x)
        assert torch.equal(result, model(x))
    with pytest.raises(RuntimeError, match="is for inference, and has no backward pass"):
        result.sum().backward()


@pytest.mark.parametrize("strict", [False, True])
def test_it_is_exported_saved_and_loaded_with_dynamic_sizes(strict):
    model, sizes = Decoder(), ({3: Dim("height", min=2)},)
    program = torch.export.export(model, (volume(6),), dynamic_shapes=sizes, strict=strict)
    assert {each.default for each in OPERATORS} <= {node.target for node in program.graph.nodes}
    torch.export.save(program, saved := io.BytesIO())
    x = torch.randn(2, 6, 3, 9, 5)
    assert torch.equal(torch.export.load(saved).module()(x), model(x))


def test_under_autocast_a_convolution_is_narrow_and_a_norm_is_as_wide_as_its_operands():
    x, weight, scale = volume(), torch.randn(4, 8, 1, 1, 1), torch.randn(4)
    with torch.autocast("cpu", torch.bfloat16):
        y = voxconv.conv3d((x, Normed(x.bfloat16(), "rms", scale)), weight)
        narrow, wide = voxconv.norm(y, "rms", scale), voxconv.norm(y, "rms", residual=x)
    half = x.bfloat16()
    assert torch.equal(y, voxconv.conv3d((half, Normed(half, "rms", scale)), weight.bfloat16()))
    assert torch.equal(narrow, voxconv.norm(y, "rms", scale))
    assert torch.equal(wide, voxconv.norm(y.float(), "rms", residual=x))


@pytest.mark.parametrize("prepared", [False, True])
def test_a_gradient_that_only_a_scale_wants_is_refused_and_not_dropped(prepared):
    normed = Normed(volume(), "rms", torch.randn(4, requires_grad=True))
    weight = torch.randn(4, 8, 1, 1, 1)
    input = volume(), normed
    result = voxconv.prepare(weight)(input) if prepared else voxconv.conv3d(input, weight)
    with pytest.raises(RuntimeError, match="is for inference"):
        result.sum().backward()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_under_autocast_a_wide_part_is_normalised_before_it_is_rounded(dtype):
    x, weight = 1e5 + 10 * volume(), torch.randn(4, 8, 1, 1, 1)
    with torch.autocast("cpu", dtype):
        y = voxconv.conv3d((volume() * 0, Normed(x, "group", groups=2, activation="relu")), weight)
    normed = voxconv.norm(x, "group", groups=2, activation="relu")
    assert torch.equal(y, voxconv.conv3d((x.zero_().to(dtype), normed.to(dtype)), weight.to(dtype)))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@torch.no_grad()
def test_a_block_is_traced_and_mapped():
    model, x = Decoder(), torch.randn(2, 1, 6, 2, 3, 4)
    expected = torch.stack([model(sample) for sample in x])
    assert torch.equal(torch.vmap(model)(x), expected)
    assert torch.equal(torch.jit.trace(model, x[0])(x[1]), expected[1])


def test_lists_that_do_not_describe_the_parts_are_refused():
    with Recorder() as recorder:
        CALLS["normed"]()
    operator, (parts, *rest) = recorder.call
    for wrong in (parts[:-1], [*parts, parts[0]]):
        with pytest.raises(ValueError, match=f"do not describe its {len(wrong)} tensors"):
            operator(wrong, *rest)


def test_meta_tensors_get_the_shape_and_the_errors():
    x = volume(device="meta")
    assert voxconv.conv_transpose3d(x, x.new_empty(4, 1, 2, 2, 2), stride=2).shape == (
        2,
        1,
        6,
        8,
        10,
    )
    with pytest.raises(ValueError, match="groups must divide the channels"):
        voxconv.norm(x, "group", groups=3)
    with pytest.raises(ValueError, match="joined parts must have the same extents"):
        voxconv.conv3d((x, x[..., 1:]), x.new_empty(4, 8, 1, 1, 1))
