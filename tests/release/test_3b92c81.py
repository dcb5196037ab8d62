"""What was written against release 3b92c81, or stored with it, still works.

The folder 3b92c81 was made by that commit's code. It is never made again: when a test here fails,
the product has broken a promise.
"""

from pathlib import Path

import pytest

from helpers import run_python
from voxconv._tools.cli import app

torch = pytest.importorskip("torch")

import voxconv.torch  # noqa: E402
from pytorch.models import pytorchs_convolutions  # noqa: E402
from release import surface  # noqa: E402

pytestmark = pytest.mark.needs("cpu")
STORED = Path(__file__).parent / "3b92c81"


@pytest.mark.needs("emulator")
def test_no_name_argument_flag_or_json_key_has_gone_or_changed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    released = set((STORED / "surface.txt").read_text().splitlines())
    facts = {*surface.names(), *surface.flags(app), *surface.json_keys()}
    # The default, None, chooses among equally right kernels on a GPU. False is still taken.
    new_defaults = {"voxconv.torch.accelerate(tune = False) by keyword"}
    assert "voxconv.torch.accelerate(tune = None) by keyword" in facts
    assert released - facts - set(map(surface.as_if_required, facts)) == new_defaults


def test_the_operators_take_every_call_that_they_took():
    for line in (STORED / "schemas.txt").read_text().splitlines():
        released = torch._C.parse_schema(line)
        operator = getattr(torch.ops.voxconv, released.name.removeprefix("voxconv::"))
        assert operator.default._schema.is_backward_compatible_with(released)


def test_an_exported_program_gives_the_same_result_in_a_process_that_only_imports_us():
    script = """
import sys, torch, voxconv.torch
program, stored = torch.export.load(sys.argv[1]), torch.load(sys.argv[2])
result = program.module()(*stored["inputs"])
torch.testing.assert_close(result, stored["result"], rtol=0, atol=0, check_stride=True)
print(sum(node.target is torch.ops.voxconv.conv3d.default for node in program.graph.nodes))
"""
    result = run_python("-c", script, STORED / "exported.pt2", STORED / "exported_result.pt")
    assert result.stdout == "2\n", result.stderr


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("plain", "fused: reflect padding"),
        ("settings", "1 calls ran on voxconv"),
        ("wan", "fused: cache and padding"),
        ("hunyuan", "fused: padding"),
        ("ltx", "fused: padding"),
        ("cogvideox", "fused: cache"),
    ],
)
@torch.no_grad()
def test_a_pickled_model_runs_accelerated_with_the_same_result_and_can_be_restored(name, note):
    pytest.importorskip("diffusers")
    stored = torch.load(STORED / f"{name}.pt", weights_only=False)

    def convolutions_left_to_pytorch():
        result, left = pytorchs_convolutions(lambda: stored["model"](*stored["inputs"]))
        # The values are small integers, but fast_math and PyTorch's kernels may round them.
        exact = name != "settings" and not left
        torch.testing.assert_close(result, stored["result"], rtol=0, atol=0 if exact else 1e-4)
        return len(left)

    assert convolutions_left_to_pytorch() == 0
    assert note in voxconv.torch.report(stored["model"])
    voxconv.torch.restore(stored["model"])
    assert convolutions_left_to_pytorch() == 1
