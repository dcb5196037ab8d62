"""`torch.compile(model, backend="voxconv")`: what it folds, and what it must leave.

Inductor takes minutes over a whole model, so most tests run the folded graph as it is. The option
`--inductor` sends all of them through it, and compiles the VAEs' encoders too.
"""

import collections

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import voxconv
from helpers import run_python
from pytorch.models import (
    VAES,
    assert_matches_original,
    build,
    distance,
    in_float64,
    pytorchs_convolutions,
    run,
)

pytestmark = pytest.mark.needs("cpu")

aten = torch.ops.aten
NOT_WORK = {"view", "slice", "getitem", "sym_size", "squeeze", "unsqueeze", "permute"}


@pytest.fixture
def graphs(monkeypatch, request):
    """The graphs that Inductor would trace."""
    seen, inductor = [], torch._inductor.compile
    real = request.config.getoption("inductor") or request.node.get_closest_marker("inductor")

    def note(module, examples):
        seen.append([node.target for node in module.graph.nodes if node.op == "call_function"])
        return make_boxed_func(module)

    def compile(module, examples, options):
        as_it_is = aot_autograd(fw_compiler=note)(module, examples)
        return inductor(module, examples, options) if real else as_it_is

    monkeypatch.setattr(torch._inductor, "compile", compile)
    return seen


def names(targets):
    found = (target.__name__.partition(".")[0] for target in targets)
    return " ".join(name for name in found if name not in NOT_WORK)


def compiled(function, **settings):
    return torch.no_grad()(torch.compile(function, backend="voxconv", fullgraph=True, **settings))


def integers(*shape):
    return torch.randint(-4, 5, shape).float()


def conv(x, w, padding=0):
    return F.conv3d(x, w, padding=padding)


def same(x, w):
    return F.conv3d(x, w, padding=1)


def first(x, count):
    return x[:, :, :1].repeat(1, 1, count, 1, 1)


def used_twice(x, w, h):
    y = same(x, w)
    return F.relu(y + x), y


def padding_used_twice(x, w, h):
    padded = F.pad(x, [1] * 6)
    return conv(padded, w), padded


def changed_after_padding(x, w, h):
    padded = F.pad(x, [1] * 6)
    x.mul_(2)
    return conv(padded, w) + x


def padding_changed(x, w, h):
    padded = F.pad(x, [1] * 6)
    padded[:, :, 0] = 3
    return conv(padded, w)


def in_place(x, w, h):
    y = same(x, w)
    y += x
    return y.relu_()


def residual_changed_between(x, w, h):
    y = same(x, w)
    x.add_(1)
    return x.add_(y)


def added_to_itself(x, w, h):
    y = same(x, w)
    return y + y


# Each gives the operators that must be left beside ours, or None if that is not of interest.
GRAPHS = {
    "everything": (
        lambda x, w, h: F.silu(x + conv(F.pad(torch.cat([h, x], 2), (1, 1, 1, 1)), w)),
        "",
    ),
    "short cache": (
        lambda x, w, h: conv(F.pad(torch.cat([h[:, :, 1:], x], -3), (1, 1, 0, 2, 1, 0)), w),
        "",
    ),
    "replicate": (lambda x, w, h: F.gelu(conv(F.pad(x, (1, 1, 1, 1, 2, 0), "replicate"), w)), ""),
    "reflect": (
        lambda x, w, h: F.leaky_relu(
            conv(F.pad(x, (0, 0, 2, 1, 0, 0), "reflect"), w, (1, 0, 1)), 0.25
        ),
        "",
    ),
    "two pads": (
        lambda x, w, h: F.gelu(same(F.pad(F.pad(x, (1, 0)), (0, 2)), w), approximate="tanh"),
        "",
    ),
    "first frames": (
        lambda x, w, h: conv(torch.cat([x[:, :, :1], first(x, 2), x], 2), w, (0, 1, 1)),
        "",
    ),
    "both ends": (lambda x, w, h: conv(torch.cat([first(x, 1), x, x[:, :, -1:]], 2), w), ""),
    "first frames, then zeros": (lambda x, w, h: same(torch.cat([first(x, 2), x], 2), w), "repeat"),
    "second frame": (lambda x, w, h: conv(torch.cat([x[:, :, 1:2], x], 2), w), ""),
    "first frame at the end": (lambda x, w, h: conv(torch.cat([x, x[:, :, :1]], 2), w), ""),
    "cache of two parts": (lambda x, w, h: conv(torch.cat([h, h, x], 2), w), "cat"),
    "two convolutions added": (lambda x, w, h: same(x, w) + same(x, w.flip(0)), "flip"),
    "in place": (in_place, ""),
    "replicate, then zeros": (
        lambda x, w, h: same(F.pad(x, [1] * 6, "replicate"), w),
        "replication_pad3d",
    ),
    "reflected twice": (
        lambda x, w, h: conv(F.pad(F.pad(x, [1] * 6, "reflect"), [1] * 6, "reflect"), w),
        "reflection_pad3d",
    ),
    "reflected cache": (
        lambda x, w, h: conv(F.pad(torch.cat([h, x], 2), [1] * 6, "reflect"), w),
        "cat",
    ),
    "ones": (lambda x, w, h: conv(F.pad(x, [1] * 6, value=1.0), w), "constant_pad_nd"),
    "cropped": (lambda x, w, h: conv(F.pad(x, (-1, 1)), w), "constant_pad_nd"),
    "padded channels": (
        lambda x, w, h: conv(F.pad(x[:, 1:], [0] * 6 + [1, 0]), w),
        "constant_pad_nd",
    ),
    "joined in height": (lambda x, w, h: conv(torch.cat([x, x], 3), w), "cat"),
    "promoted cache": (lambda x, w, h: conv(torch.cat([h.half(), x], 2), w), "_to_copy cat"),
    "broadcast": (lambda x, w, h: same(x, w) + x[:, :1], "add"),
    "broadcast result": (lambda x, w, h: conv(x[:, :, :3], w, (0, 1, 1)) + x, "add"),
    "promoted": (lambda x, w, h: same(x, w) + x.double(), "_to_copy add"),
    "scaled": (lambda x, w, h: torch.add(x, same(x, w), alpha=2), "add"),
    "number": (lambda x, w, h: same(x, w) + 2, "add"),
    "activation first": (lambda x, w, h: same(x, w).relu() + x, "add"),
    "added to itself": (added_to_itself, "add"),
    "used twice": (used_twice, "add relu"),
    "padding used twice": (padding_used_twice, "constant_pad_nd"),
    "changed after padding": (changed_after_padding, "constant_pad_nd mul"),
    "residual changed between": (residual_changed_between, "add new_empty_strided copy add"),
    "padding changed": (padding_changed, None),
    "nothing but padding": (
        lambda x, w, h: conv(F.pad(x[:, :, :0], [2] * 6), w),
        "constant_pad_nd",
    ),
    "circular": (lambda x, w, h: conv(F.pad(x, [1] * 6, "circular"), w), None),
    "unbatched": (lambda x, w, h: same(x[0], w).view(-1), None),
    "channels-last": (
        lambda x, w, h: same(x.contiguous(memory_format=torch.channels_last_3d), w) + x,
        "clone",
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_only_what_is_safe_is_folded(graphs, name):
    function, expected_left = GRAPHS[name]
    inputs = integers(2, 4, 5, 6, 7), integers(4, 4, 3, 3, 3), integers(2, 4, 2, 6, 7)
    copies = [tensor.clone() for tensor in inputs]
    expected = function(*copies)
    result = compiled(function)(*inputs)
    torch.testing.assert_close((result, inputs), (expected, copies), check_stride=True)
    assert aten.convolution.default not in graphs[0]
    others = [target for target in graphs[0] if target is not torch.ops.voxconv.conv3d.default]
    assert expected_left in (None, names(others))


class Residual(nn.Module):
    def __init__(self, **norm):
        super().__init__()
        self.conv = nn.Conv3d(4, 4, 3, padding=1, padding_mode="replicate", bias=not norm)
        self.norm = nn.BatchNorm3d(4, **norm)
        for tensor in (*self.norm.parameters(), self.norm.running_mean, self.norm.running_var):
            tensor.data.uniform_(0.5, 2)

    def forward(self, x):
        return F.relu(self.norm(self.conv(x)) + x)


@pytest.mark.inductor
@pytest.mark.parametrize("norm", [{}, {"affine": False}], ids=["affine", "plain"])
def test_batch_norm_is_folded_with_weights_that_are_read_afresh_at_any_size(graphs, norm):
    model = Residual(**norm).eval()
    fast = compiled(model, dynamic=True)
    for shape in ((2, 4, 5, 6, 7), (3, 4, 8, 5, 11)):
        x = torch.randn(shape)
        model.norm.running_mean += 1
        model.conv.weight.data *= 2
        assert distance(fast(x), in_float64(model, x)) < 1e-6
    assert len(graphs) == 1
    assert graphs[0][-1] is torch.ops.voxconv.conv3d.default
    assert not {"relu", "replication_pad3d", "convolution"} & set(names(graphs[0]).split())


def test_a_batch_norm_is_not_folded_into_float16_weights(graphs):
    model, x = Residual().eval().half(), 1000 * torch.randn(2, 4, 5, 6, 7).half()
    model.norm.running_var.fill_(60_000)
    model.conv.weight.data /= 1000  # Scaled once more, they would be subnormal.
    assert distance(compiled(model)(x), in_float64(model, x)) < 1e-3
    assert "batch_norm" in names(graphs[0])


def test_a_batch_norm_in_training_is_left(graphs):
    model, x = Residual(), torch.randn(2, 4, 5, 6, 7)
    assert distance(compiled(model)(x), in_float64(model, x)) < 1e-6
    assert "batch_norm" in names(graphs[0])


@pytest.mark.inductor
def test_with_gradients_the_graph_goes_to_inductor_as_it_is(graphs):
    x, w = integers(1, 2, 3, 3, 3), integers(2, 2, 3, 3, 3).requires_grad_()
    result = torch.compile(same, backend="voxconv")(x, w)
    gradients = [torch.autograd.grad(y.sum(), w) for y in (result, same(x, w))]
    torch.testing.assert_close(*gradients)


def test_transposed_and_2d_convolutions_are_ours_and_float64_is_left(graphs):
    def function(x, w):
        return (
            F.conv_transpose3d(x, w),
            F.conv2d(x[0], w[:, :1, 0].expand(-1, 3, -1, -1)),
            conv(x.double(), w.double()),
        )

    inputs = integers(1, 2, 3, 3, 3), integers(2, 2, 2, 2, 2)
    torch.testing.assert_close(compiled(function)(*inputs), function(*inputs))
    assert graphs[0].count(aten.convolution.default) == 1


@pytest.mark.inductor
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_whole_block_is_one_operator(graphs, dynamic):
    def function(x, skip, w):
        joined = torch.cat([x, F.relu(F.instance_norm(skip), inplace=True)], 1)
        return F.silu(same(F.interpolate(joined, scale_factor=2), w))

    fast = compiled(function, dynamic=dynamic)
    for depth in (5, 10)[: 1 + dynamic]:
        inputs = *torch.randn(2, 2, 4, depth, 6, 7), torch.randn(9, 8, 3, 3, 3)
        assert distance(fast(*inputs), function(*(each.double() for each in inputs))) < 1e-6
    assert [names(graph) for graph in graphs] == ["conv3d_block"]


def test_autocast_does_not_keep_the_padding_and_the_cache_out(graphs):
    def function(x, w, h):
        return conv(F.pad(torch.cat([h, x], 2), (1, 1, 1, 1)), w)

    inputs = integers(2, 4, 5, 6, 7), integers(4, 4, 3, 3, 3), integers(2, 4, 2, 6, 7)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(compiled(function)(*inputs), function(*inputs))
    assert names(graphs[0]) == "_to_copy _to_copy _to_copy conv3d"


def test_a_cache_whose_depth_changes_is_still_folded(graphs):
    def function(x, w, h):
        return conv(F.pad(torch.cat([h, x], 2), (1, 1, 1, 1, 3 - h.shape[2], 0)), w)

    fast = compiled(function, dynamic=True)
    for frames, depth in ((2, 5), (3, 8), (2, 9), (1, 6)):
        inputs = integers(1, 4, depth, 6, 7), integers(4, 4, 3, 3, 3), integers(1, 4, frames, 6, 7)
        assert torch.equal(fast(*inputs), function(*inputs))
    assert {names(graph) for graph in graphs} == {"conv3d"}


def models_and_dtypes():
    """Tracing takes the same long time in either dtype, so by default the models take turns."""
    for turn, name in enumerate(["dynunet", *VAES]):
        for index, dtype in enumerate([torch.float32, torch.bfloat16]):
            marks = [pytest.mark.inductor] * (name == "dynunet") + [pytest.mark.long] * (
                (turn + index) % 2
            )
            yield pytest.param(name, dtype, marks=marks, id=f"{name}-{dtype}")


@pytest.mark.parametrize(("name", "dtype"), list(models_and_dtypes()))
def test_a_model_matches_its_original_with_no_convolution_left_to_pytorch(
    graphs, request, name, dtype
):
    model, x = build(name, dtype)
    if name not in VAES:
        model = torch.compile(model, backend="voxconv")
    for key, part in list(model.named_children()) if name in VAES else []:
        if key == "encoder" and not request.config.getoption("inductor"):
            voxconv.torch.accelerate(part)
        else:
            setattr(model, key, torch.compile(part, backend="voxconv"))
    run(model, x)  # The profiler would see the convolutions that are traced.
    result, left = pytorchs_convolutions(lambda: run(model, x))
    assert left == []
    assert_matches_original(name, result)
    counts = collections.Counter(" ".join(map(names, graphs)).split())
    norms = [
        count for operator, count in counts.items() if "_norm" in operator or operator == "rsqrt"
    ]
    assert sum(norms) == (name == "hunyuan") * (1 + bool(request.config.getoption("inductor")))


def test_the_back_end_is_found_by_name_without_an_import():
    result = run_python("-c", "import torch; print('voxconv' in torch.compiler.list_backends())")
    assert result.stdout.strip() == "True", result.stderr


def test_inductor_knows_which_inputs_a_cuda_graph_need_not_copy(monkeypatch):
    static = []

    def lower(module, examples, inputs_to_check, **settings):
        static.append([tuple(examples[index].shape) for index in settings["static_input_idxs"]])
        raise NotImplementedError

    monkeypatch.setattr("torch._inductor.compile_fx.fx_codegen_and_compile", lower)
    model = nn.Sequential(nn.Conv3d(2, 3, 1), nn.ReLU())
    with (
        torch.compiler.config.patch(force_disable_caches=True),
        pytest.raises(Exception, match="NotImplementedError"),
    ):
        compiled(model, mode="reduce-overhead")(torch.ones(1, 2, 2, 2, 2))
    assert static == [[(3, 2, 1, 1, 1), (3,)]]
