"""Verifies and times a whole model, with random weights, before and after `accelerate`."""

import copy
import ctypes
import functools
import importlib
import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import voxconv
from voxconv._arrays import framework_of
from voxconv._backends import load_backend
from voxconv._backends.base import wall_clock
from voxconv._backends.cpu.threads import num_threads
from voxconv._tools.bench.job import Job
from voxconv._tools.bench.layer import OURS, Result, pytorch_device
from voxconv._tools.bench.timing import time_in_turns

# How far the two results may lie apart, relative to their norm. Errors grow from layer to layer.
MAX_DISTANCES = {"float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}
MAX_FAST_MATH_DISTANCE = 2e-2
M_MMAP_THRESHOLD = -3


class Model(NamedTuple):
    module: str
    name: str
    settings: dict[str, Any]
    small_input: tuple[int, ...]
    input: tuple[int, ...]


MODELS = {
    # Latents of 5 frames of 128x128, and of 17 frames of 480x832.
    "wan21": Model("diffusers", "AutoencoderKLWan", {}, (1, 16, 2, 16, 16), (1, 16, 5, 60, 104)),
    "dynunet": Model(
        "monai.networks.nets",
        "DynUNet",
        {"spatial_dims": 3, "in_channels": 1, "out_channels": 3, "kernel_size": [3] * 6}
        | {"strides": [1, 2, 2, 2, 2, 2], "upsample_kernel_size": [2] * 5},
        (1, 1, 64, 64, 64),
        (1, 1, 128, 128, 128),
    ),
}


def measure_model(name: str, job: Job, runs: int) -> Result:
    """The job's layer plays no part."""
    from voxconv._tools.bench.baselines import at_its_best

    model, x = _build(MODELS[name], job)
    result = Result(f"{name} {'x'.join(map(str, x.shape))}", "accelerate")
    models = {OURS: _accelerated(copy.deepcopy(model), job), "pytorch": model}
    contenders = {key: functools.partial(_run, each, x) for key, each in models.items()}
    with at_its_best(job.fast_math, num_threads()):
        ours, theirs = (run().double() for run in contenders.values())
        distance = float((ours - theirs).norm() / theirs.norm())
        del ours, theirs
        limit = max(MAX_DISTANCES[job.dtype], MAX_FAST_MATH_DISTANCE * job.fast_math)
        result.notes.append(f"the results differ by {distance:.2g} of their norm")
        if not distance <= limit:
            return result
        events = x.is_cuda and load_backend(job.backend).stopwatch(framework_of("input", x))
        result.timings = time_in_turns(contenders, runs, events or wall_clock)

    # Each in a process of its own, in which no memory is left over from an earlier run.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for key in contenders:
            task = pool.submit(_peak_bytes, MODELS[name], job, key == OURS, num_threads())
            result.peak_bytes[key] = task.result()
    peaks = (f"{size / 2**20:,.0f} MiB with {key}" for key, size in result.peak_bytes.items())
    result.notes.append(f"peak memory beyond the model: {', '.join(peaks)}")
    return result


def _build(recipe: Model, job: Job) -> tuple[Any, Any]:
    import torch

    try:
        kind = getattr(importlib.import_module(recipe.module), recipe.name)
    except ImportError as error:
        package = recipe.module.partition(".")[0]
        raise ValueError(f"{recipe.name} needs the package {package}: {error}.") from None
    torch.manual_seed(0)
    place = pytorch_device(job.backend), getattr(torch, job.dtype)
    x = torch.randn(recipe.input if job.full_size else recipe.small_input).to(*place)
    return torch.nn.Module.to(kind(**recipe.settings).eval(), *place), x


def _accelerated(model: Any, job: Job) -> Any:
    from voxconv.torch import accelerate

    return accelerate(model, backend=job.backend, fast_math=job.fast_math)


def _run(model: Any, x: Any) -> Any:
    return model.decode(x).sample if hasattr(model, "decode") else model(x)


def _peak_bytes(recipe: Model, job: Job, accelerated: bool, threads: int) -> int:
    import torch

    from voxconv._tools.bench.baselines import at_its_best

    voxconv.set_num_threads(threads)
    model, x = _build(recipe, job)
    run = functools.partial(_run, _accelerated(model, job) if accelerated else model, x)
    with at_its_best(job.fast_math, threads):
        if not x.is_cuda:
            return resident_growth(run)
        run()  # cuDNN's tuning takes all the memory that it can.
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return int(torch.cuda.max_memory_allocated() - before)


def resident_growth(function: Callable[[], object]) -> int:
    """By how many bytes the process's resident set grows, at its peak, while `function` runs.

    It leaves allocation slower for the rest of the process.
    """

    def status(field: str) -> int:
        text = Path("/proc/self/status").read_text()
        return int(re.findall(rf"{field}:\s*(\d+) kB", text)[0]) << 10

    # Left alone, glibc keeps freed arrays resident, by amounts that swing widely from run to run.
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, 128 << 10)
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = status("VmRSS")
    function()
    return status("VmHWM") - before
