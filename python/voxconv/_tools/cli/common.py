"""What the commands share: options, and ways of printing."""

import contextlib
import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


def parse_shape(text: str, what: str = "a shape") -> tuple[int, ...]:
    """Reads 1,8,4 or 1x8x4 or (1, 8, 4)."""
    parts = re.split(r"\s*[,xX ]\s*", text.strip("()[] \t").rstrip(","))
    if not all(re.fullmatch(r"[0-9]{1,18}", part) for part in parts):
        raise ValueError(f"{what} is whole numbers such as 1,2,2, but this is {text!r}.")
    return tuple(map(int, parts))


@contextlib.contextmanager
def progress_bar(total: float) -> Iterator[Callable[[str, float], None]]:
    """Gives a function that takes a label and the work done so far. Only a terminal shows it."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn()
    # It is drawn only when told to, so that no thread of its own disturbs a timing.
    with Progress(
        *columns,
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task("", total=total)
        yield lambda label, done: progress.update(
            task, description=label, completed=done, refresh=True
        )


def print_json(value: Any) -> None:
    print(json.dumps(_strict(value), indent=2, allow_nan=False))


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, so those become the strings "nan" and "inf"."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
