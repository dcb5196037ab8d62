"""The one path from keywords and arrays to a result. Every call goes along it."""

from typing import Any

from voxconv._arrays import framework_of, stream_handle
from voxconv._backends import find_backend
from voxconv._backends.base import Context, Snapshot
from voxconv._ops import Keywords, Operands, Options
from voxconv._ops.options import parse_norms
from voxconv._runtime.call import Call, require_memory
from voxconv._runtime.planning import plan_for
from voxconv._runtime.shortcut import Shortcuts
from voxconv._runtime.tuning import tuned_kernel


class Path:
    """A prepared operator has one of its own, with the options and weights that it has fixed."""

    def __init__(
        self, options: Options | None = None, snapshot: Snapshot | None = None, tune: bool = False
    ) -> None:
        self._options = options
        self._snapshot = snapshot
        self._tune = tune
        self._shortcuts = Shortcuts()

    def run(self, keywords: Keywords, given: Operands[Any]) -> Any:
        stream = None if keywords.stream is None else stream_handle(keywords.stream)
        if self._options:
            varying: tuple[Any, ...] = (stream is None, keywords.norms)
        else:  # One shortcut serves every stream.
            varying = (keywords if stream is None else keywords._replace(stream=0))[:]
        key, result = self._shortcuts.attempt(varying, given, stream)
        if result is not None:
            return result

        fixed = self._options
        options = fixed._replace(norms=parse_norms(keywords.norms)) if fixed else keywords.parse()
        framework = framework_of("input", given.input, stream)
        with framework.on_stream():
            call = Call(options, given, Context(framework, self._snapshot))
            require_memory(call.views)
            backend = find_backend(keywords.backend, call.ordinal, keywords.stream)
            kernel = tuned_kernel(backend, call) if self._tune else keywords.kernel
            plan = plan_for(backend, call.op, kernel, call.ordinal)
            # A choice that is yet to be tuned may change.
            if key and (kernel or not self._tune):
                self._shortcuts.learn(key, call, backend, plan)
            return call.run(backend, plan)


run = Path().run
