"""Plans and launches the CUDA kernels, on whichever device a subclass opens."""

import abc
import functools
import re
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

from voxconv._arrays import Array, Framework, Tensor
from voxconv._backends.base import Addresses, Backend, Context, Plan, Snapshot, Step
from voxconv._backends.cuda import norms, packing, planner
from voxconv._backends.cuda.device import Buffers, Device
from voxconv._backends.cuda.models import GpuModel, named_model
from voxconv._backends.cuda.packing import FOLDED_WEIGHT, GATHERED_FEATURES, PACKED_WEIGHT
from voxconv._backends.cuda.peaks import datasheet_peaks
from voxconv._backends.cuda.recipe import Launch, Recipe, make_recipe
from voxconv._backends.cuda.table import KERNELS
from voxconv._backends.cuda.weight_cache import WeightCache
from voxconv._ops import Conv, Features, Norm, Op, Peaks, Statistics, canonical
from voxconv._ops.features import features
from voxconv._ops.layouts import from_ncdhw

SNAPSHOT = "snapshot"
# `make_recipe` holds each family to its own features, for what is left after any gathering.
FEATURES = {name: kernel.family.features | GATHERED_FEATURES for name, kernel in KERNELS.items()}


class GpuBackend(Backend):
    has_streams = True

    @abc.abstractmethod
    def open(self, ordinal: int | None) -> Device:
        """The device for arrays that are on this CUDA device, or with None, on the host."""

    def kernels(self) -> Mapping[str, Features]:
        return FEATURES

    def norm_kernels(self) -> Mapping[str, Features]:
        return norms.KERNELS

    def trilinear_kernels(self) -> Mapping[str, Features]:
        return {"trilinear": features("trilinear residual")}

    def kernel_of(self, candidate: str) -> str:
        return re.sub(r"_splitk\d+$", "", candidate)

    def target(self, ordinal: int | None, device: str | None) -> GpuModel:
        return self.open(ordinal).model if device is None else named_model(device)

    def rank(self, op: Conv, offered: Collection[str], target: GpuModel) -> Mapping[str, Recipe]:
        return {recipe.name: recipe for recipe in planner.rank(op, frozenset(offered), target)}

    def refusal(self, op: Conv, candidate: str, target: GpuModel) -> str:
        made = make_recipe(KERNELS[self.kernel_of(candidate)], op, target)
        return made if isinstance(made, str) else "the planner does not split it that way"

    def step(self, op: Conv, recipe: Recipe, target: GpuModel) -> Step:
        workspace = sum(tensor.nbytes for tensor in recipe.workspaces.values())
        return Step(op, workspace, _summary(recipe, target), _reason(op, recipe, target), recipe)

    def norm_step(self, op: Norm | Statistics, kernel: str, target: GpuModel) -> Step:
        return norms.norm_step(op, target)

    def workspace_bytes(self, steps: Sequence[Step]) -> int:
        return sum(tensor.nbytes for tensor in _shared_workspaces(steps).values())

    def peaks(self, op: Op, device: str | None) -> Peaks | None:
        return datasheet_peaks(self.target(None, device).name, op)

    def run(self, plan: Plan, addresses: Addresses, context: Context) -> None:
        framework, snapshot = context
        device, stream = self.open(framework.device), framework.stream
        cache = _weight_cache(snapshot, device) if snapshot else None
        given = {n: Array(t, addresses[n], framework.device) for n, t in plan._buffers.items()}
        with device.current():
            if cache:
                cache.wait_for(SNAPSHOT, stream)
            buffers = {"out": device.writable_copy(given["out"], framework)}
            for name in [name for name in given if name != "out"]:
                upload = functools.partial(device.upload, given[name], framework)
                stays = snapshot and name in snapshot.arrays and framework.device is None
                buffers[name] = cache.keep(name, upload, stream) if cache and stays else upload()
            # All of this must live until `download` has waited.
            for name, tensor in (plan._temporaries | _shared_workspaces(plan._steps)).items():
                if not cache or name not in (FOLDED_WEIGHT, PACKED_WEIGHT):
                    buffers[name] = device.allocate(tensor, framework)
            for step in plan._steps:
                own = buffers | {
                    name: buffers[name]._replace(tensor=tensor)
                    for name, tensor in step.work.workspaces.items()
                    if name in buffers
                }
                if isinstance(step.work, Recipe):
                    _convolve(device, step.work, own, cache, framework)
                else:
                    _normalize(device, step.work, own, stream)
            if cache:
                cache.used(framework)
            device.download(buffers["out"], given["out"], framework)

    def allocate(self, tensor: Tensor, framework: Framework) -> Array:
        if framework.device is None:
            return super().allocate(tensor, framework)
        device = self.open(framework.device)
        with device.current():
            return device.allocate(tensor, framework)

    def snapshot(
        self, arrays: dict[str, Array], channels_last: bool, framework: Framework
    ) -> Snapshot:
        device = self.open(framework.device)
        if framework.device is None:
            return super().snapshot(arrays, channels_last, framework)

        def copy(array: Array) -> Array:
            """It is channels-last, so most kernels need no other."""
            tensor = array.tensor
            op = packing.gather_weight(canonical(tensor, channels_last)._replace(buffer="weight"))
            own = _kept_copy(device, Launch("gather", op), {"weight": array}, framework)
            steps = from_ncdhw(own.tensor.strides, channels_last) if tensor.shape[1:] else (1,)
            return own._replace(tensor=Tensor(tensor.shape, steps, tensor.dtype))

        with device.current():
            copies = {name: copy(array) for name, array in arrays.items()}
            device.download(copies["weight"], copies["weight"], framework)
            snapshot = Snapshot(copies, arrays["weight"].tensor, {})
            cache = _weight_cache(snapshot, device)
            cache.keep(SNAPSHOT, lambda: copies, framework.stream)
            cache.used(framework)
        return snapshot


def _weight_cache(snapshot: Snapshot, device: Device) -> WeightCache:
    cache: WeightCache | None = snapshot.packed.get(device)
    return cache or snapshot.packed.setdefault(device, WeightCache(device))


def _shared_workspaces(steps: Sequence[Step]) -> dict[str, Tensor]:
    """The largest of each name. Steps run in order on one stream, so they can take turns at it."""
    every = (item for step in steps for item in step.work.workspaces.items())
    return dict(sorted(every, key=lambda item: item[1].nbytes))


def _convolve(
    device: Device,
    recipe: Recipe,
    buffers: Buffers,
    cache: WeightCache | None,
    framework: Framework,
) -> None:
    copies = {"fold": recipe.packing.fold, "gather": recipe.packing.weight}
    launches = [Launch(kernel, op) for kernel, op in copies.items() if op]
    if cache:
        # What a copy holds depends on those before it, so they are all in its key.
        for count, launch in enumerate(launches, start=1):
            make = functools.partial(_kept_copy, device, launch, buffers, framework)
            key = tuple(launches[:count])
            buffers[launch.op.destination.buffer] = cache.keep(key, make, framework.stream)
        launches = []
    _launch_all(device, launches + recipe.launches, buffers, framework.stream, recipe.native_ops)


def _normalize(device: Device, launch: norms.NormLaunch, buffers: Buffers, stream: int) -> None:
    op, module = launch.op, device.kernels
    function = module.launch_norm if isinstance(op, Norm) else module.launch_statistics
    with device.addresses(buffers, {op.destination.buffer, *launch.workspaces}) as addresses:
        workspace = addresses[norms.PARTIAL_MOMENTS] if launch.workspaces else 0
        native = _native_op(module, op, launch.native_ops)
        if launch.split is None:
            module.launch_trilinear(native, addresses, stream)
        else:
            function(native, addresses, launch.split, workspace, stream)


def _launch_all(
    device: Device,
    launches: list[Launch],
    buffers: Buffers,
    stream: int,
    known: dict[Hashable, Any],
) -> None:
    written = {launch.op.destination.buffer for launch in launches}
    with device.addresses(buffers, written) as addresses:
        for kernel, op, splits in launches:
            device.kernels.launch(
                kernel, _native_op(device.kernels, op, known), addresses, splits, stream
            )


def _native_op(module: Any, op: Op, known: dict[Hashable, Any]) -> Any:
    """Each step knows its own, so that a call of a thousand launches reads none again."""
    if (native := known.get((module, op))) is None:
        native = known[module, op] = module.Op(op) if isinstance(op, Conv) else module.NormOp(op)
    return native


def _kept_copy(device: Device, launch: Launch, buffers: Buffers, framework: Framework) -> Array:
    target = device.allocate(launch.op.destination, framework, kept=True)
    buffers = buffers | {launch.op.destination.buffer: target}
    _launch_all(device, [launch], buffers, framework.stream, {})
    return target


def _summary(recipe: Recipe, model: GpuModel) -> str:
    steps = ["fold the weight"] if recipe.packing.fold else []
    steps += [f"pack the {name}" for name in ("weight", "input") if getattr(recipe.packing, name)]
    steps.append("convolve" if recipe.pieces == 1 else f"convolve, in {recipe.pieces} pieces")
    if recipe.splits > 1:
        steps.append(f"add {recipe.splits} slices")
    launches = "1 launch" if recipe.launch_count == 1 else f"{recipe.launch_count} launches"
    return f"{launches} on {model.name}: {', '.join(steps)}"


def _reason(op: Conv, recipe: Recipe, model: GpuModel) -> str:
    time = f"it ranks first, at a modelled {1e3 * recipe.seconds(model):.3g} ms"
    if not recipe.kernel.family.uses_tensor_cores:
        return f"{time}; with so few channels a group, tensor cores would mostly multiply padding"
    useful = op.multiply_adds / recipe.issued_multiply_adds
    return f"{time}; {useful:.1%} of its tiles' multiply-adds are useful"
