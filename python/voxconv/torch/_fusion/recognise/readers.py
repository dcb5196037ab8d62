"""Which of the functions that have no rule are sure to leave their arguments' memory as it is."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

# Moving a module to another dtype or device calls these, and leaves the old memory alone.
_READERS = {Tensor.data.__get__, Tensor.data.__set__, Tensor.grad.__get__, Tensor.is_leaf.__get__}
_READERS.add(torch._has_compatible_shallow_copy_type)


def only_reads(function: Any, keywords: dict[str, Any]) -> bool:
    return "out" not in keywords and _reads_without_out(function)


@functools.lru_cache(maxsize=4096)
def _reads_without_out(function: Any) -> bool:
    """ATen's schemas say so for PyTorch's compiled functions, but omit running statistics."""
    if function in _READERS:
        return True
    if isinstance(function, torch._ops.OpOverload):
        return function.namespace == "aten" and _are_read(function._schema.arguments)
    is_compiled = inspect.isbuiltin(function) or inspect.ismethoddescriptor(function)
    owner = getattr(function, "__objclass__", function)
    if not is_compiled or (getattr(owner, "__module__", None) or "").partition(".")[0] != "torch":
        return False
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{function.__name__}")
    return bool(schemas) and all(
        _are_read([each for each in schema.arguments if not each.is_out]) for schema in schemas
    )


def _are_read(arguments: list[Any]) -> bool:
    writes = any(each.alias_info and each.alias_info.is_write for each in arguments)
    return not writes and not any("running" in each.name for each in arguments)
