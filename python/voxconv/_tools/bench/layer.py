"""Verifies and times one layer."""

import contextlib
import dataclasses
import functools
import importlib.util
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import voxconv
from voxconv._arrays import framework_of, to_numpy
from voxconv._backends import load_backend
from voxconv._backends.base import wall_clock
from voxconv._backends.cpu.threads import num_threads
from voxconv._ops import Cost
from voxconv._tools.bench.job import Job, map_arrays
from voxconv._tools.bench.timing import Timing, time_in_turns
from voxconv._tools.layers import normal_arrays

OURS = "voxconv"
BASELINES = ("pytorch", "im2col", "float32")
VERIFIED_POSITIONS = 64

Run = Callable[[], Any]


@dataclass
class Result:
    name: str
    kernel: str
    cost: Cost | None = None
    timings: dict[str, Timing] = field(default_factory=dict)  # Empty if our result was wrong.
    peak_bytes: dict[str, int] = field(default_factory=dict)
    shares: dict[str, float] = field(default_factory=dict)  # Where a whole model's time goes.
    notes: list[str] = field(default_factory=list)

    def ratio(self, baseline: str) -> float | None:
        """How many times as fast we are."""
        if baseline not in self.timings:
            return None
        return self.timings[baseline].median / self.timings[OURS].median


def has_pytorch() -> bool:
    return importlib.util.find_spec("torch") is not None


def pytorch_device(backend: str) -> str | None:
    """Where the arrays live, as PyTorch's tensors. None for NumPy's arrays."""
    if not has_pytorch():
        return None
    import torch

    on_gpu = load_backend(backend).reads_cuda_arrays and torch.cuda.is_available()
    return "cuda" if on_gpu else "cpu"


def measure_layer(job: Job, against: Collection[str], runs: int) -> Result:
    plan = job.plan()
    result = Result(job.layer.name, plan.kernel, plan.cost)
    device = pytorch_device(job.backend)
    with contextlib.ExitStack() as stack:
        if device is not None:
            from voxconv._tools.bench.baselines import at_its_best

            stack.enter_context(at_its_best(job.fast_math, num_threads()))
        jobs = {OURS: job}
        if "float32" in against:
            jobs = {"float32": dataclasses.replace(job, dtype="float32", kernel=None), **jobs}
        contenders: dict[str, Run] = {}
        # The job itself comes last, so that the baselines get its arrays, and first in each turn.
        for name, each in jobs.items():
            arguments, ours = _ours(each, device)
            verify = _verifier(each, arguments)
            if not (report := verify(ours())):
                result.notes.append(str(report))
                return result
            contenders = {name: ours, **contenders}
        for name, make in _baselines(job, arguments, against).items():
            try:
                if (run := make()) is None:
                    continue
                if verify(run()):
                    contenders[name] = run
                else:
                    result.notes.append(f"{name} is outside the tolerance, and was not timed")
            except (RuntimeError, MemoryError) as error:
                result.notes.append(f"{name} failed: {str(error).splitlines()[0]}")
        # Only work on a GPU's own arrays is asynchronous.
        events = device == "cuda" and load_backend(job.backend).stopwatch(
            framework_of("the result", contenders[OURS]())
        )
        timings = time_in_turns(contenders, runs, events or wall_clock)

    # Of PyTorch's two memory orders, the faster counts.
    for name, timing in sorted(timings.items(), key=lambda item: item[1].median):
        result.timings.setdefault(name.partition(",")[0], timing)
    return result


def _ours(job: Job, device: str | None) -> tuple[dict[str, Any], Run]:
    if device is None:
        make = normal_arrays(job.dtype, job.channels_last)
    else:
        from voxconv._tools.bench.baselines import normal_tensors

        make = normal_tensors(job, device)
    arguments = job.arguments(make)
    return arguments, job.runner(arguments)


def _verifier(job: Job, arguments: dict[str, Any]) -> Callable[[Any], Any]:
    on_host = map_arrays(arguments, functools.partial(to_numpy, "an operand"))
    sample = VERIFIED_POSITIONS * job.op.destination.shape[1]
    return functools.partial(voxconv.check, **on_host, sample=sample)


def _baselines(
    job: Job, arguments: dict[str, Any], against: Collection[str]
) -> dict[str, Callable[[], Run | None]]:
    if not {"pytorch", "im2col"}.intersection(against):
        return {}
    from voxconv._tools.bench.baselines import as_im2col, in_pytorch

    makers: dict[str, Callable[[], Run | None]] = {}
    if "pytorch" in against:
        makers["pytorch, contiguous"] = lambda: in_pytorch(job, arguments, channels_last=False)
        if job.channels_last:
            makers["pytorch, channels-last"] = lambda: in_pytorch(job, arguments, True)
    if "im2col" in against:
        makers["im2col"] = lambda: as_im2col(job, arguments)
    return makers
