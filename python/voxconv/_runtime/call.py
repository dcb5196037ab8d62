"""One call's arrays: seen in place, checked against each other, and given to a back end."""

from typing import Any, TypeGuard

from voxconv._arrays import Array, Framework, Spec, framework_of, view_of
from voxconv._arrays.overlap import overlap
from voxconv._backends.base import Backend, Context, Plan
from voxconv._ops import Norm, Operands, Options
from voxconv._ops.validate import validate


def view_all(framework: Framework, given: Operands[Any]) -> Operands[Array]:
    """Views each array that is given, and checks that all are on one device."""
    views = Operands.named(
        {
            name: array if isinstance(array, Array) else view_of(name, array, framework.stream)
            for name, array in given.items()
        }
    )
    placed = [(name, view) for name, view in views.items() if has_memory(view)]
    for name, view in placed[1:]:
        if view.device != placed[0][1].device:
            raise ValueError(
                f"all arrays must be on one device, but {placed[0][0]} is on "
                f"{_place(placed[0][1])} and {name} on {_place(view)}."
            )
    return views


def has_memory(view: Array | None) -> TypeGuard[Array]:
    return view is not None and not isinstance(view.owner, Spec)


def require_memory(views: Operands[Array]) -> None:
    for name, view in views.items():
        if not has_memory(view):
            raise TypeError(f"{name} must have values, but is a Spec, which only `plan` takes.")


def _place(view: Array) -> str:
    return "the host" if view.device is None else f"cuda:{view.device}"


class Call:
    def __init__(self, options: Options, given: Operands[Any], context: Context) -> None:
        """A snapshot takes the place of the given weight and bias."""
        framework, snapshot = self.context = context
        given = Operands.named(dict(given.items(), **snapshot.arrays)) if snapshot else given
        self.out: Any = given.out
        self.views = views = view_all(framework, given)
        self.ordinal = next((view.device for view in views.arrays() if has_memory(view)), None)
        tensors = views.map(lambda view: view.tensor)
        weight = snapshot.original_weight if snapshot else tensors.weight
        inputs = [part.input for part in tensors.parts(len(options.norms))]
        order_from = (*inputs, *filter(None, [weight])) if framework.has_strides else ()
        self.op, self.result = validate(options, tensors, order_from)
        if has_memory(views.out):
            self._check_out(views.out)

    @property
    def is_empty(self) -> bool:
        return self.op.destination.shape[0] == 0

    def may_be_out(self, name: str) -> bool:
        """Whether `out` may be this operand, if both start at one address."""
        op = self.op
        in_place = (op.residual, op.input) if isinstance(op, Norm) else (op.residual,)
        return op.destination._replace(buffer=name) in in_place

    def _check_out(self, out: Array) -> None:
        if not out.writable:
            kind = type(self.out).__name__
            raise ValueError(f"out must be writable, but this {kind} is read-only.")
        for name, view in self.views.items():
            if name == "out" or not has_memory(view):
                continue
            if view.address == out.address and self.may_be_out(name):
                continue
            if overlap(out.tensor, view.tensor, view.address - out.address):
                raise ValueError(
                    f"out shares memory with {name}, which would change while it is being read. "
                    f"The only operand that out may be is {'input or ' * isinstance(self.op, Norm)}"
                    "residual, element for element."
                )

    def launch(self, backend: Backend, plan: Plan, out: Array) -> None:
        addresses = {name: array.address for name, array in self.views.items()}
        backend.run(plan, addresses | {"out": out.address}, self.context)

    def run(self, backend: Backend, plan: Plan) -> Any:
        result, out, framework = self.out, self.views.out, self.context.framework
        if out is None:
            result = framework.empty(*self.result)
            out = view_of("out", result, framework.stream)
        if not self.is_empty:
            self.launch(backend, plan, out)
        if out.converted:
            result[...] = out.owner
        if self.out is not None:
            framework_of("out", result, framework.stream).was_written(result)
        return result
