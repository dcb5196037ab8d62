"""The CPU back end's plans and launches."""

import functools
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

from voxconv._arrays import Tensor, host_array
from voxconv._backends.base import Addresses, Backend, Context, Plan, Step, load_module
from voxconv._backends.cpu.blocking import choose_blocking
from voxconv._backends.cpu.methods import Method, explain, method_names, ranked_methods
from voxconv._backends.cpu.peaks import measured_peaks
from voxconv._backends.cpu.threads import num_threads
from voxconv._ops import Conv, Peaks
from voxconv._ops.features import Features, features

if TYPE_CHECKING:
    from voxconv._cpu import InstructionSet

# All methods share one window fill and one epilogue.
FEATURES = features(
    "groups history replicate reflect circular "
    "alpha bias residual relu leaky_relu slope silu gelu gelu_tanh"
)


@functools.cache
def instruction_sets() -> list["InstructionSet"]:
    """Those that can run here, the fastest first."""
    return list(load_module("_cpu").instruction_sets())


@functools.cache
def _kernels() -> dict[str, Features]:
    return {f"{name}_{isa.name}": FEATURES for isa in instruction_sets() for name in method_names()}


class CpuBackend(Backend):
    name = "cpu"
    takes_shortcuts = True

    def describe(self) -> str:
        names = ", ".join(isa.name for isa in instruction_sets())
        return f"{num_threads()} threads; instruction sets: {names}"

    def kernels(self) -> Mapping[str, Features]:
        return _kernels()

    def target(self, ordinal: int | None, device: str | None) -> int:
        self.refuse_device(device)
        return num_threads()

    def rank(self, op: Conv, offered: Collection[str], target: int) -> Mapping[str, Any]:
        every = ((isa, method) for isa in instruction_sets() for method in ranked_methods(op, isa))
        named = {f"{method.name}_{isa.name}": (isa, method) for isa, method in every}
        return {name: settings for name, settings in named.items() if name in offered}

    def refusal(self, op: Conv, candidate: str, target: int) -> str:
        return "its algorithm is for other shapes, or needs fast_math"

    def step(self, op: Conv, settings: tuple["InstructionSet", Method], target: int) -> Step:
        isa, method = settings
        blocking = choose_blocking(op, isa, method, target)
        module = load_module("_cpu")
        native = module.Op(op)
        convolution = module.Convolution(native, isa, method, blocking)
        filters = min(blocking.panels * method.panel_width(isa), method.set_size(op))
        summary = (
            f"tiles of {'x'.join(map(str, blocking.tile))} positions by {filters} filters, "
            f"on {blocking.threads} CPU thread{'s' * (blocking.threads > 1)}"
        )
        work = convolution, native, (isa.lanes, method, op.weight)
        return Step(op, convolution.workspace_bytes, summary, explain(op, isa, method), work)

    def peaks(self, op: Conv, device: str | None) -> Peaks:
        return measured_peaks(instruction_sets()[0], self.target(None, device))

    def run(self, plan: Plan, addresses: Addresses, context: Context) -> None:
        framework, snapshot = context
        for step in plan._steps:
            convolution, op, packed_format = step.work
            packed = snapshot.packed.get(packed_format) if snapshot else None
            if snapshot and not packed:
                packed = host_array(Tensor.packed((convolution.packed_floats,), "float32"))
                convolution.pack(addresses["weight"] + step.op.weight.offset, packed.address)
                snapshot.packed[packed_format] = packed
            convolution.run(op, addresses, packed.address if packed else 0, framework.has_openmp)
