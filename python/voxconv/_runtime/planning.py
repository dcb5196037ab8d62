"""Lowers an op, and gives each step a kernel that has declared all its features."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from voxconv._arrays import Tensor
from voxconv._backends.base import Backend, Plan
from voxconv._lowering import lower
from voxconv._ops import Conv
from voxconv._ops.cost import cost_of
from voxconv._ops.features import features_of, unaccepted
from voxconv._scalars import one_of


def check_kernel_name(backend: Backend, kernel: str | None) -> None:
    if kernel is not None:
        name = backend.kernel_of(kernel) if isinstance(kernel, str) else kernel
        one_of(f"a kernel of the {backend.name} back end", name, backend.kernels())


def plan_for(
    backend: Backend, op: Conv, kernel: str | None, ordinal: int | None, device: str | None = None
) -> Plan:
    check_kernel_name(backend, kernel)
    return _plan(backend, op, kernel, ordinal is None, backend.target(ordinal, device))


@functools.lru_cache(maxsize=256)
def _plan(backend: Backend, op: Conv, kernel: str | None, on_host: bool, target: Hashable) -> Plan:
    cost = cost_of(op)
    if op.batch == 0:
        # Nothing will run, but the kernel is checked as for any other batch.
        op = op.piece((0, 0, 0, 0), (1, *op.extents[1:]))
    ops = lower(backend.from_host(op) if on_host else op)
    ranks = [_rank(backend, each, target) for each in ops]
    # The step with the most work speaks for the plan.
    main = max(range(len(ops)), key=lambda index: ops[index].multiply_adds)
    candidates = tuple(name for name in ranks[main] if all(name in rank for rank in ranks))
    for each, rank in zip(ops, ranks, strict=True):
        if kernel is not None and kernel not in rank:
            reason = unaccepted(each, backend.kernels()[backend.kernel_of(kernel)])
            raise ValueError(
                f"kernel {kernel!r} cannot run this problem: "
                f"{reason or backend.refusal(each, kernel, target)}. "
                f"These can: {', '.join(map(repr, candidates))}."
            )
    chosen = [kernel or next(iter(rank)) for rank in ranks]
    steps = [backend.step(ops[i], ranks[i][name], target) for i, name in enumerate(chosen)]
    temporaries = _temporaries(ops)
    workspace = sum(step.workspace_bytes for step in steps)
    return Plan(
        kernel=chosen[main],
        candidates=candidates,
        workspace_bytes=workspace + sum(tensor.nbytes for tensor in temporaries.values()),
        cost=cost,
        _summary="; then ".join(step.summary for step in steps),
        _reason="it was asked for" if kernel else steps[main].reason,
        _steps=tuple(steps),
        _buffers={tensor.buffer: tensor for tensor in op.tensors()} | temporaries,
    )


def _rank(backend: Backend, op: Conv, target: Hashable) -> Mapping[str, Any]:
    needed, kernels = features_of(op), backend.kernels()
    offered = frozenset(name for name, accepted in kernels.items() if needed <= accepted)
    if not offered or not (ranked := backend.rank(op, offered, target)):
        unknown = ", ".join(sorted(needed.difference(*kernels.values()) or needed))
        raise ValueError(f"no kernel of the {backend.name} back end takes {unknown}.")
    return ranked


def _temporaries(ops: Sequence[Conv]) -> dict[str, Tensor]:
    """Flat memory for each buffer that only the steps know."""
    written = [op.destination for op in ops if op.destination.buffer != "out"]
    ends = sorted(((t.offset + t.bounds()[1]) // t.itemsize, t.buffer, t.dtype) for t in written)
    return {name: Tensor.packed((end,), dtype) for end, name, dtype in ends}
