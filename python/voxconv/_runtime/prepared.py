"""A convolution whose weights are fixed."""

from typing import Any, NoReturn, Self

from voxconv._arrays import framework_of
from voxconv._backends import find_backend
from voxconv._ops import Keywords, Operands
from voxconv._ops.normed import COMPOUND, unpack
from voxconv._ops.shapes import check_weight
from voxconv._ops.validate import check_dtypes
from voxconv._runtime.call import require_memory, view_all
from voxconv._runtime.dispatch import run_untraced
from voxconv._runtime.path import Path
from voxconv._runtime.planning import check_kernel_name
from voxconv._scalars import flag


class Prepared:
    """What `voxconv.prepare` returns. It serves inputs of any size."""

    def __init__(self, keywords: Keywords, weight: Any, bias: Any, tune: bool) -> None:
        options, kernel = keywords.parse(), keywords.kernel
        if flag("tune", tune) and kernel is not None:
            raise ValueError(f"tune=True chooses the kernel, so it cannot go with {kernel=}.")
        framework = framework_of("weight", weight)
        with framework.on_stream():
            views = view_all(framework, Operands(None, weight, bias))
            require_memory(views)
            tensors = views.map(lambda view: view.tensor)
            assert tensors.weight is not None
            check_dtypes(options, tensors._replace(input=tensors.weight), "weight")
            check_weight(options, tensors.weight.shape, tensors.bias and tensors.bias.shape)
            backend = find_backend(keywords.backend, framework.device)
            check_kernel_name(backend, kernel)
            snapshot = backend.snapshot(dict(views.items()), options.channels_last, framework)
        self._weight = tensors.weight
        self._keywords = Keywords(
            backend=backend.name, kernel=kernel, transposed=options.transposed
        )
        self._path = Path(options, snapshot, tune)

    def __call__(
        self,
        input: Any,
        *,
        history: Any = None,
        residual: Any = None,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        keywords = self._keywords if stream is None else self._keywords._replace(stream=stream)
        given = Operands(input, None, None, history, residual, out)
        if isinstance(input, COMPOUND):
            keywords, given = unpack(keywords, given)
        return run_untraced(self._path.run, keywords, given)

    # It never changes, so it can stand for its own copy. It holds addresses, which cannot travel.
    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a prepared operator cannot be pickled. Save its weight, and call prepare again."
        )

    def __repr__(self) -> str:
        weight, backend = self._weight, self._keywords.backend
        return f"<prepared conv3d: {weight.dtype} weight {weight.shape}, on {backend}>"
