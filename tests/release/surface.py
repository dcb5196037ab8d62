"""Lists the public surface as facts, one to a line. A release may add facts, but drop none."""

import inspect
import re

import numpy as np
import typer

import voxconv
import voxconv.torch
from helpers import run_command

TINY = "--input-shape 1,2,3,3,3 --weight-shape 2,2,1,1,1"
FILES = "--input x.npy --weight x.npy --bias b.npy --output"
COMMANDS = [
    "info",
    "pitfalls --backend emulator --shape 1,1,2,2,8 --out-channels 4",
    f"check {FILES} right.npy",
    f"check {FILES} without_bias.npy",
    f"plan {TINY} --device a100",
    f"bench {TINY} --runs 1 --against pytorch,im2col,float32",
]


def arguments(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        how = "by keyword" if each.kind is each.KEYWORD_ONLY else f"at {place}"
        default = "" if each.default is each.empty else f" = {each.default!r}"
        yield f"{name}({each.name}{default}) {how}"


def names():
    for module in (voxconv, voxconv.reference, voxconv.torch):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            yield path
            if inspect.isclass(value) and issubclass(value, Exception):
                yield f"{path} is a {value.__base__.__name__}"
            elif callable(value):
                yield from arguments(path, value)

    x = np.ones((1, 1, 1, 1, 1), np.float32)
    plan = voxconv.plan(x, x)
    results = {"plan()": plan, "plan().cost": plan.cost, "check()": voxconv.check(x, x, x)}
    for path, value in {**results, "Spec()": voxconv.Spec((1,), "float32")}.items():
        yield from (f"{path}.{name}" for name in dir(value) if not name.startswith("_"))
    yield from arguments("prepare()", voxconv.prepare(x))


def flags(app):
    for name, command in typer.main.get_command(app).commands.items():
        for each in command.params:
            default = "required" if each.required else f"default {each.default!r}"
            yield from (f"voxconv {name} {spelling}, {default}" for spelling in each.opts)


def as_if_required(fact):
    """An argument or a flag that was required may gain a default: every call still works."""
    return re.sub(
        r", default .*", ", required", re.sub(r" = .*(?=\) (at \d+|by keyword)$)", "", fact)
    )


def _keys(value, path):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from _keys(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from _keys(item, f"{path}[]")


def json_keys():
    """It writes to the current folder."""
    x, bias = np.ones((1, 1, 1, 1, 1), np.float32), np.float32([5])
    for name, array in {"x": x, "b": bias, "right": x + 5, "without_bias": x}.items():
        np.save(name, array)
    for command in COMMANDS:
        words = command.split()
        yield from _keys(run_command(*words, "--json").json, f"voxconv {words[0]} --json: ")
