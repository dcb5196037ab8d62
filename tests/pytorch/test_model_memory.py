"""When a running model's tensors are freed, and which of them get each other's memory."""

import weakref

import pytest
import torch
import torch.nn.functional as F

from pytorch.test_deferral import C, Program, assert_as_in_pytorch, random_program
from voxconv._arrays.recycler import MIN_BYTES, Recycler
from voxconv.torch import _launch, accelerate, restore

pytestmark = pytest.mark.needs("cpu")


def large_volume():
    return torch.randn(1, C, 16, 128, 128, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def launches(monkeypatch):
    """Each one's name, and which of the earlier results were still held."""
    seen, results = [], []

    def call(self, choice, given, addresses, call=_launch.Attachment.call):
        held = [index for index, each in enumerate(results) if each() is not None]
        result = call(self, choice, given, addresses)
        seen.append((choice.keywords.name, held))
        results.append(weakref.ref(result))
        return result

    monkeypatch.setattr(_launch.Attachment, "call", call)
    return seen


def test_memory_is_given_out_again_only_once_no_tensor_has_it():
    recycler = Recycler()
    first = recycler.take(MIN_BYTES)
    view = torch.empty(0).set_(first)[5:]
    assert recycler.take(MIN_BYTES) is not first
    del view
    assert recycler.take(MIN_BYTES) is first


def test_free_memory_goes_back_once_there_is_no_room_for_it():
    recycler = Recycler()
    first = weakref.ref(recycler.take(16 * MIN_BYTES))
    recycler.take(2 * MIN_BYTES)
    assert first() is not None
    recycler.take(3 * MIN_BYTES)
    assert first() is None


def test_free_memory_makes_way_for_a_large_result_of_pytorchs():
    recycler = Recycler()
    first = weakref.ref(recycler.take(16 * MIN_BYTES))
    recycler.make_room(2 * MIN_BYTES)
    assert first() is not None
    recycler.make_room(3 * MIN_BYTES)
    assert first() is None


def test_a_small_call_lets_go_of_what_a_large_one_has_kept():
    recycler = Recycler()
    large = weakref.ref(recycler.take(16 * MIN_BYTES))
    recycler.end_call()
    recycler.take(MIN_BYTES)
    assert large() is not None
    recycler.end_call()
    assert large() is None


def chain(m, x):
    for _ in range(6):
        x = m.conv(x)
    return x


@pytest.fixture
def taken(monkeypatch):
    """Weak references to the storages that were given out."""
    seen, take = [], Recycler.take

    def noting(*call):
        storage = take(*call)
        seen.append(weakref.ref(storage))
        return storage

    monkeypatch.setattr(Recycler, "take", noting)
    return seen


@torch.no_grad()
def test_a_chain_takes_turns_at_two_tensors_and_the_next_call_gets_all_but_the_result(taken):
    model, x = accelerate(Program(chain)), large_volume()
    first = model(x)
    assert (len(taken), len({id(each()) for each in taken})) == (6, 2)
    kept, expected = taken[-2](), first.clone()
    second = model(-x)
    assert taken[6]() is kept
    assert second.data_ptr() != first.data_ptr()
    assert torch.equal(first, expected)
    assert torch.equal(model(x), expected)


@torch.no_grad()
@pytest.mark.parametrize("ending", ["deleted", "restored", "followed by another"])
def test_kept_memory_goes_back_when_the_model_is(taken, ending):
    model = accelerate(Program(chain))
    model(large_volume())
    kept = taken[-2]
    assert kept() is not None
    if ending == "deleted":
        del model
    elif ending == "restored":
        restore(model)
    else:
        accelerate(Program(chain))(large_volume())
    assert kept() is None


def test_a_storage_that_the_model_keeps_is_not_used_again():
    def function(m, x):
        storage = m.conv(x).untyped_storage()
        return m.conv(m.conv(m.conv(-x))).sum(), torch.empty(0).set_(storage)

    assert_as_in_pytorch(function, large_volume)


def test_random_programs_with_every_tensor_recycled_and_every_norm_apart(monkeypatch):
    for module in ("_arrays.recycler", "_arrays.pytorch"):
        monkeypatch.setattr(f"voxconv.{module}.MIN_BYTES", 1)
    monkeypatch.setattr("voxconv.torch._fusion.evaluate.MIN_APART", 1)
    for seed in range(1000, 1200):
        assert_as_in_pytorch(random_program(seed), strides=False)


@pytest.mark.parametrize(
    ("activation", "expected"),
    [
        (F.relu, [("conv3d", []), ("conv3d", [0])]),
        (F.silu, [("conv3d", []), ("norm", [0]), ("conv3d", [1])]),
    ],
)
def test_the_source_of_a_norm_that_needs_a_pass_is_freed_before_the_convolution(
    launches, activation, expected
):
    assert_as_in_pytorch(lambda m, x: m.conv(activation(F.group_norm(m.conv(x), 2))), large_volume)
    assert launches == expected


@torch.no_grad()
def test_a_value_whose_last_frames_are_cached_stays_channels_last(monkeypatch):
    def function(m, x):
        y = F.silu(F.group_norm(x, 2))
        cache = y[:, :, -2:].clone()
        return m.conv(y), cache

    strides, call = {}, _launch.Attachment.call

    def noting(self, choice, given, addresses):
        strides[choice.keywords.name] = given.input.stride(1)
        return call(self, choice, given, addresses)

    monkeypatch.setattr(_launch.Attachment, "call", noting)
    accelerate(Program(function))(large_volume())
    assert strides["conv3d"] == 1


@pytest.mark.parametrize("softmax", [torch.softmax, torch.Tensor.softmax, F.softmax])
@pytest.mark.parametrize("order", [torch.contiguous_format, torch.channels_last_3d])
@torch.no_grad()
def test_a_last_softmax_leaves_the_models_memory_for_the_next_call(softmax, order, taken):
    model = accelerate(Program(lambda m, x: softmax(m.conv(x), dim=1)))
    x = large_volume().contiguous(memory_format=order)
    result = model(x)
    logits, probabilities = (each() for each in taken)
    assert logits is not None
    assert probabilities.data_ptr() == result.data_ptr()
    torch.testing.assert_close(result, restore(model)(x), check_stride=True)
