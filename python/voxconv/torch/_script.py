"""Runs a TorchScript graph's operators from Python, where a session can see them."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch.utils._pytree import tree_map

from voxconv.torch._fusion.calls import tensors_in
from voxconv.torch._fusion.scope import Scope, open_session

Values = dict[int, Any]  # By their numbers in the graph.


class Unsupported(Exception):
    """The graph has a node that we cannot run."""


def _raise(message: str, *_: Any) -> NoReturn:
    raise torch.jit.Error(message)


# Through the dispatcher, these would work on a copy of a list, or lose its elements' type.
_IN_PYTHON: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::TupleIndex": operator.getitem,
    "prim::unchecked_cast": lambda value: value,
    "prim::Uninitialized": lambda: None,
    "prim::RaiseException": _raise,
    "aten::format": lambda text, *values: text.format(*values),
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__not__": operator.not_,
    "aten::len": len,
    "aten::__getitem__": operator.getitem,
}
_ON_CONTAINERS: dict[str, Callable[..., Any]] = {
    "aten::append": lambda items, item: items.append(item) or items,
    "aten::_set_item": lambda items, key, item: items.__setitem__(key, item) or items,
    "aten::extend": list.extend,
    "aten::insert": list.insert,
    "aten::reverse": list.reverse,
    "aten::pop": lambda items, *key: items.pop(*key),
    "aten::list": list,
    "aten::add": operator.add,
    "aten::add_": operator.iadd,
    "aten::slice": lambda items, *bounds: items[slice(*bounds)],
    "aten::__contains__": operator.contains,
}
_UNPACKING = ("prim::ListUnpack", "prim::TupleUnpack")
_CONTAINERS = (torch.ListType, torch.DictType)
_PLAIN_TYPES = (torch.TensorType, torch.IntType, torch.FloatType, torch.BoolType, torch.StringType)


class Attributes:
    """A module's lists reach Python as copies, so each is read once and written back at the end."""

    def __init__(self) -> None:
        self._held: dict[tuple[int, str], tuple[Any, Any, Any]] = {}

    def get(self, module: Any, name: str) -> Any:
        if (key := (hash(module), name)) not in self._held:
            if not isinstance(value := module.getattr(name), list | dict):
                return value
            self._held[key] = module, value, value.copy()
        return self._held[key][1]

    def set(self, module: Any, name: str, value: Any) -> Sequence[Any]:
        self._held[hash(module), name] = module, value, self
        return ()

    def write_back(self) -> None:
        for (_, name), (module, value, before) in self._held.items():
            if before is self or not _are_identical(value, before):
                if session := open_session():
                    with torch._C.DisableTorchFunction():
                        session.expose(tensors_in([value]))
                module.setattr(name, value)


def _are_identical(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return list(first) == list(second) and _are_identical([*first.values()], [*second.values()])
    return len(first) == len(second) and all(map(operator.is_, first, second))


class Instruction(NamedTuple):
    run: Callable[[Values, Attributes, list[Any]], Sequence[Any]]
    inputs: list[int]
    outputs: list[int]
    dead: list[int]  # What is not read again. To drop it lets its step be fused, and frees memory.


class Block:
    def __init__(self, block: Any) -> None:
        self._inputs, self._outputs = _numbers(block.inputs()), _numbers(block.outputs())
        nodes = list(block.nodes())
        own = {*self._inputs, *(number for node in nodes for number in _numbers(node.outputs()))}
        own -= set(self._outputs)
        self._instructions: list[Instruction] = []
        for node in reversed(nodes):
            inputs, outputs = _numbers(node.inputs()), _numbers(node.outputs())
            dead = own.intersection([*_reads(node), *outputs])
            own -= dead
            self._instructions.append(Instruction(_translate(node), inputs, outputs, list(dead)))
        self._instructions.reverse()
        self._results = [
            n for node in nodes for n in _numbers(node.outputs()) if n in self._outputs
        ]

    def __call__(self, values: Values, attributes: Attributes, given: Sequence[Any]) -> list[Any]:
        values.update(zip(self._inputs, given, strict=True))
        for run, inputs, outputs, dead in self._instructions:
            operands = [values[number] for number in inputs]
            values.update(zip(outputs, run(values, attributes, operands), strict=True))
            del operands
            for number in dead:
                del values[number]
        results = [values[number] for number in self._outputs]
        for number in self._results:
            del values[number]
        return results


def _numbers(values: Any) -> list[int]:
    return [value.unique() for value in values]


def _reads(node: Any) -> Iterator[int]:
    yield from _numbers(node.inputs())
    for block in node.blocks():
        yield from _numbers(block.outputs())
        for inner in block.nodes():
            yield from _reads(inner)


def _translate(node: Any) -> Callable[[Values, Attributes, list[Any]], Sequence[Any]]:
    kind, blocks = node.kind(), [Block(block) for block in node.blocks()]
    if kind == "prim::If":
        return lambda values, attributes, given: blocks[not given[0]](values, attributes, ())
    if kind == "prim::Loop":
        return lambda values, attributes, given: _loop(blocks[0], values, attributes, *given)
    if kind in ("prim::GetAttr", "prim::SetAttr"):
        name = node.s("name")
        if kind == "prim::GetAttr":
            return lambda _, attributes, given: [attributes.get(given[0], name)]
        return lambda _, attributes, given: attributes.set(given[0], name, given[1])
    if kind == "prim::Constant":
        # A function's constant is left over from inlining its calls.
        is_function = node.output().type().kind() == "FunctionType"
        value = None if is_function else node.output().toIValue()
        return lambda *_: [value.copy() if isinstance(value, list | dict) else value]
    if kind in _UNPACKING:
        return lambda _, __, given: list(given[0])
    function, count = _function_of(node), node.outputsSize()
    if count > 1:
        return lambda _, __, given: function(*given)
    return lambda _, __, given: [function(*given)][:count]


def _loop(
    body: Block, values: Values, attributes: Attributes, limit: int, goes_on: bool, *carried: Any
) -> Sequence[Any]:
    state: Sequence[Any] = carried
    for index in range(limit):
        if not goes_on:
            break
        goes_on, *state = body(values, attributes, [index, *state])
    return state


def _function_of(node: Any) -> Callable[..., Any]:
    kind, types = node.kind(), [value.type() for value in node.inputs()]
    if kind == "prim::TupleConstruct" and not node.output().type().annotation_str.startswith(
        "Tuple"
    ):
        raise Unsupported("a named tuple")
    if kind in _IN_PYTHON:
        return _IN_PYTHON[kind]
    if types and isinstance(types[0], _CONTAINERS) and kind in _ON_CONTAINERS:
        return _ON_CONTAINERS[kind]
    if kind == "prim::ConstantChunk":
        chunks, dim = node.i("chunks"), node.i("dim")
        return lambda tensor: tensor.chunk(chunks, dim)
    if kind == "aten::warn":
        return lambda text, *_: torch.ops.aten.warn(text)
    if node.schema() == "(no schema)" or next(node.blocks(), None) is not None:
        raise Unsupported(kind)
    schema = torch._C.parse_schema(node.schema())
    changed = [a.type for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    is_typed = not any(each.kind() in ("ClassType", "InterfaceType") for each in types)
    if not is_typed or not all(isinstance(each, _PLAIN_TYPES) for each in changed):
        raise Unsupported(kind)
    space, name = kind.split("::")
    function = getattr(getattr(getattr(torch.ops, space), name), schema.overload_name or "default")
    named = [argument.name for argument in schema.arguments if argument.kwarg_only]
    if not named:
        return function  # type: ignore[no-any-return]
    count = len(named)
    return lambda *given: function(*given[:-count], **dict(zip(named, given[-count:], strict=True)))


class ScriptedForward:
    """Stands in for a ScriptModule's `forward`. Its graph, and so its file, stays as it is."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.method = scope.module._c._get_method("forward")
        self._program = Block(self.method.inlined_graph)
        self._arguments = self.method.schema.arguments[1:]

    def __getattr__(self, name: str) -> Any:
        """Such as `graph` and `code`."""
        return getattr(self.method, name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        given, left = list(arguments), dict(keywords)
        for argument in self._arguments[len(given) :]:
            if argument.name in left or argument.has_default_value():
                given.append(left.pop(argument.name, argument.default_value))
        fits = not left and len(given) == len(self._arguments)
        is_ours = fits and not torch.compiler.is_compiling()
        if not is_ours or self.scope.is_too_small(given) or not self.scope.can_open(given):
            return self.method(*arguments, **keywords)
        # TorchScript works on its own copies of lists.
        return self.scope.run(self._interpret, tree_map(lambda leaf: leaf, given), {})

    def _interpret(self, *given: Any) -> Any:
        attributes = Attributes()
        try:
            return self._program({}, attributes, [self.method.owner, *given])[0]
        finally:
            attributes.write_back()
