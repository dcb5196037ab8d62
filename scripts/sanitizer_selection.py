"""A short run of every kind of CUDA kernel, for compute-sanitizer to watch.

Host arrays give each operand an allocation of its own exact size, so a stray access shows.
"""

import sys
from typing import Any

import numpy as np

import voxconv
from voxconv._ops import Keywords, Operands
from voxconv._runtime.path import run
from voxconv._tools.layers import normal_arrays

FUSED = {"padding_mode": "replicate", "activation": "silu"}
CASES: list[tuple[str, str, bool, dict[str, Any]]] = [
    ("optimized_f16_128x128x32", "float16", True, {}),
    ("analytic_bf16_128x128x32", "bfloat16", True, {}),
    ("fused_f16_256x96x32", "float16", True, FUSED),
    ("fused_bf16_192x160x32", "bfloat16", False, FUSED),
    ("fused_f16_64x64x32_splitk", "float16", False, FUSED),
    ("fused_f32_128x64x16", "float32", True, FUSED),
    ("direct_channels_last", "float16", True, {**FUSED, "groups": 40}),
    ("direct_channels_last", "float32", False, {**FUSED, "groups": 4}),
    ("direct_simple", "float16", False, FUSED),
]


def main(backend: str) -> int:
    failures = 0
    for prefix, dtype, channels_last, options in CASES:
        make = normal_arrays(dtype, channels_last)
        weight = make((40, 40 // options.get("groups", 1), 3, 3, 3))
        arrays = make((1, 40, 3, 7, 9)), weight, make((40,))
        options = {**options, "padding": "causal"}
        if "activation" in options:
            options |= {"history": make((1, 40, 1, 7, 9)), "residual": make((1, 40, 3, 7, 9))}
        candidates = voxconv.plan(*arrays, backend=backend, **options).candidates
        kernel = min((name for name in candidates if name.startswith(prefix)), key=len)
        output = voxconv.conv3d(*arrays, backend=backend, kernel=kernel, **options)
        report = voxconv.check(output, *arrays, **options)
        print(f"{kernel:<32}{report}")
        failures += not report.ok
    return int(failures + blocks(backend) + trilinear(backend) > 0)


def blocks(backend: str) -> int:
    """The norm, statistics and fold kernels, on whole and partial tiles in both memory orders."""
    failures = 0
    for dtype, channels_last in (("float16", True), ("bfloat16", False), ("float32", False)):
        make = normal_arrays(dtype, channels_last)
        x, scale, weight = make((2, 140, 2, 4, 9)), make((2, 140, 1, 2, 3)), make((8, 280, 1, 3, 3))
        input = voxconv.Normed(x, "layer", scale), voxconv.Normed(x, "group", groups=7)
        options: dict[str, Any] = {"padding": "same", "upsample": (1, 2, 2)}
        output = voxconv.conv3d(input, weight, backend=backend, **options)
        report = voxconv.check(output, input, weight, **options)
        print(f"{'block, ' + dtype:<32}{report}")
        failures += not report.ok
    return failures


def trilinear(backend: str) -> int:
    """A constant stays one, on whole vectors of channels and on a partial one."""
    ones = np.moveaxis(np.ones((1, 2, 3, 5, 20), np.float16), -1, 1)
    output = run(Keywords(backend=backend, convolves=False, trilinear=True), Operands(ones))
    is_right = bool((output == 1).all())
    print(f"{'trilinear':<32}{'ok' if is_right else 'wrong'}")
    return not is_right


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
