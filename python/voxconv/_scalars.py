"""Checks of one argument that is not an array. Each error gives the rule and the value."""

import contextlib
import numbers
import operator
from collections.abc import Collection
from typing import Any, cast

import numpy as np

INT_LIMIT = 2**31
FLOAT32_MAX = float(np.finfo(np.float32).max)


def one_of(what: str, name: object, choices: Collection[str]) -> str:
    """Returns `name` if it is among `choices`, and otherwise lists them in an error."""
    if isinstance(name, str) and name in choices:
        return name
    error = ValueError if isinstance(name, str) else TypeError
    raise error(f"{what} must be one of {', '.join(map(repr, choices))}, but is {name!r}.")


def integer(what: str, value: Any, minimum: int, limit: int = INT_LIMIT) -> int:
    if type(value) is not int:
        with contextlib.suppress(TypeError):
            if "bool" not in str(getattr(value, "dtype", type(value))):
                value = int(operator.index(value))
        if type(value) is not int:
            raise TypeError(f"{what} must be an integer, but is {value!r}.")
    if not minimum <= value < limit:
        raise ValueError(f"{what} must be from {minimum} to {limit - 1}, but is {value}.")
    return value


def real(what: str, value: Any) -> float:
    number: Any = value.item() if isinstance(value, np.generic) else value
    if type(number) is not float and (
        isinstance(number, bool) or not isinstance(number, numbers.Real)
    ):
        raise TypeError(f"{what} must be a real number, but is {value!r}.")
    if not abs(cast(float, number)) <= FLOAT32_MAX:
        raise ValueError(f"{what} must be finite in float32, but is {value!r}.")
    return float(number)


def flag(what: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{what} must be True or False, but is {value!r}.")
    return bool(value)


def dtype_name(dtype: Any) -> str:
    """The name of a dtype of NumPy, ml_dtypes, PyTorch or JAX, or of one given by name."""
    if type(dtype).__module__ == "torch" or (isinstance(dtype, str) and dtype == "bfloat16"):
        return str(dtype).removeprefix("torch.")
    if dtype is not None:  # NumPy would take that for float64.
        with contextlib.suppress(TypeError):
            return str(np.dtype(dtype).name)
    raise TypeError(f"a dtype must be float16, bfloat16 or float32, but is {dtype!r}.")
