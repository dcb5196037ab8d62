"""Runs one block on voxconv or in PyTorch, and remembers what became of it."""

import collections
import functools
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from voxconv._arrays import framework_of
from voxconv._backends import find_backend
from voxconv._backends.base import Context
from voxconv._ops import Keywords, Operands
from voxconv._runtime.call import Call
from voxconv._runtime.dispatch import dispatch, run_profiled
from voxconv._runtime.planning import plan_for
from voxconv._runtime.tuning import tuned_kernel
from voxconv.torch._eligibility import allows_tf32
from voxconv.torch._operator import as_autocast

PYTORCH = "PyTorch"
TUNED_KERNELS = 4  # The planner's best, which are timed beside PyTorch.
MAX_CHOICES = 4096

_choices: dict[Any, str] = {}
# A GPU's times are only those of its launches, unless a benchmark sets this.
wait_for_device: Callable[[], None] | None = None


class Settings(NamedTuple):
    backend: str | None
    fast_math: bool
    tune: bool


class Block(NamedTuple):
    keywords: Keywords
    given: Operands[Any]
    original: Callable[[], Any]  # Does the same in PyTorch, which then also words any error.
    fused: tuple[str, ...] = ()


class Outcome(NamedTuple):
    ran: str  # A kernel, or PYTORCH.
    note: str  # What was fused, or what PyTorch ran and why.
    weight: tuple[int, tuple[int, ...]] | None = None  # In a graph: its address and its shape.


class Attachment:
    """An attribute of a module, whose class therefore stays as it is.

    Models are pickled with a subclass's path and the arguments of its constructor, so neither may
    change. It holds the module weakly, so that deleting a model frees its weights at once.
    """

    is_eager = True
    is_graph = False  # Then no submodule is called, and only its weight can name a block.
    call: Callable[[Keywords, Operands[Any]], Any] = staticmethod(run_profiled)

    def __init__(self, module: Any, backend: str | None, fast_math: bool, tune: bool) -> None:
        self._module = weakref.ref(module)
        self.settings = Settings(backend, fast_math, tune)
        self.calls: collections.Counter[Outcome] = collections.Counter()
        self.seconds: dict[Outcome, float] = collections.defaultdict(float)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.module, *self.settings)

    @property
    def module(self) -> Any:
        return alive(self._module)

    def count(self, outcome: Outcome, start: float) -> None:
        if wait_for_device is not None:
            wait_for_device()
        self.calls[outcome] += 1
        self.seconds[outcome] += time.perf_counter() - start

    def launch(self, block: Block) -> Any:
        keywords, tune, weight = (
            with_settings(self.settings, block),
            self.settings.tune and block.keywords.convolves,
            None,
        )
        if self.is_graph and block.given.weight is not None:
            weight = block.given.weight.data_ptr(), tuple(block.given.weight.shape)
        try:
            kernel = _choose(tune, keywords, block.given, block.original)
            reason = "it was faster when tuned"
        except (ValueError, TypeError) as error:
            kernel, reason = PYTORCH, f"voxconv refused it: {error}"
        start = time.perf_counter()
        if kernel == PYTORCH:
            result, note = block.original(), f"{keywords.name}: {reason}"
        else:
            result = self.call(keywords._replace(kernel=kernel) if tune else keywords, block.given)
            note = _listed(keywords.name, block.fused)
        self.count(Outcome(kernel, note, weight), start)
        return result


def alive(module: weakref.ref[Any]) -> Any:
    if (found := module()) is None:
        raise RuntimeError(
            "this is a shallow copy of an accelerated module that has been deleted. Call "
            "voxconv.torch.restore on it, and then accelerate it again."
        )
    return found


def with_settings(settings: Settings, block: Block) -> Keywords:
    keywords, device = block.keywords, block.given.input.device.type
    fast_math = keywords.convolves and (settings.fast_math or allows_tf32(device))
    return keywords._replace(backend=settings.backend, fast_math=fast_math)


@functools.cache
def _listed(name: str, fused: tuple[str, ...]) -> str:
    if not fused:
        return "change of memory order" * (name == "copy")
    return "fused: " + " and ".join(filter(None, (", ".join(fused[:-1]), fused[-1])))


def _choose(
    tune: bool, keywords: Keywords, given: Operands[Any], original: Callable[[], Any]
) -> str:
    device = given.input.device
    autocast = torch.is_autocast_enabled(device.type)
    dtype = torch.get_autocast_dtype(device.type) if autocast else None
    arrays = tuple((name, t.shape, t.stride(), t.dtype) for name, t in given.items())
    key = arrays, keywords, dtype, device, tune
    if (known := _choices.get(key)) is not None:
        return known

    # The plan also checks the shapes. It is for the arrays that autocast will make.
    cast = as_autocast(given, dtype, None) if autocast else given
    ours = Call(keywords.parse(), cast, Context(framework_of("input", cast.input)))
    backend = find_backend(keywords.backend, ours.ordinal)
    candidates = plan_for(backend, ours.op, None, ours.ordinal).candidates
    choice: str | None = candidates[0]
    if tune:
        contenders: dict[str, Callable[[], object]] = {
            name: functools.partial(dispatch, keywords._replace(kernel=name), given)
            for name in candidates[:TUNED_KERNELS]
        }
        choice = tuned_kernel(backend, ours, contenders | {PYTORCH: original})
    if choice is None:
        return candidates[0]
    if len(_choices) >= MAX_CHOICES:
        _choices.clear()
    return _choices.setdefault(key, choice)
