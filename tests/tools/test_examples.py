"""Each Python example, as a user runs it."""

import re
import socket

import pytest

from helpers import REPOSITORY, run_python

pytestmark = pytest.mark.needs("cpu")
EXAMPLES = REPOSITORY / "examples"


def output_of(*arguments, **environment):
    result = run_python(*arguments, **environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_quickstart_prints_the_kernel_the_time_and_the_verdict():
    pattern = r"kernel: +\w+\n(.*\n)*time: +[\d.]+ ms.*\ncheck: +ok: all 2,396,160"
    assert re.search(pattern, output_of(EXAMPLES / "quickstart.py"))


def test_a_vae_decodes_the_same_video_before_and_after():
    pytest.importorskip("diffusers")
    text = output_of(EXAMPLES / "accelerate_vae.py", 8, CUDA_VISIBLE_DEVICES="")
    assert "fused: cache and padding" in text
    assert not re.search(r"(Conv\dd|RMS_norm) +\d+ +PyTorch", text)
    assert float(text.split()[-1]) < 1e-4


def test_a_streamed_video_matches_the_whole():
    assert "match the whole video" in output_of(EXAMPLES / "stream_video.py")


def test_numpy_needs_no_pytorch():
    script = "import runpy, sys; sys.modules['torch'] = None; runpy.run_path(sys.argv[1])"
    text = output_of("-c", script, EXAMPLES / "numpy_volume.py")
    assert text.startswith("ok: all 786,432 elements")
    nearest, farthest = map(float, re.findall(r"lie (\S+) to (\S+)", text)[0])
    assert 20 - 1.75 < nearest < 20 < farthest < 20 + 1.75  # The filter reaches sqrt(3).


def test_two_ranks_that_split_the_height_equal_the_whole():
    pytest.importorskip("torch")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    torchrun = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    text = output_of(
        *torchrun.split(),
        EXAMPLES / "split_by_height.py",
        GLOO_SOCKET_IFNAME="lo",
        CUDA_VISIBLE_DEVICES="",
    )
    assert sorted(re.findall(r"rank (\d) of 2: its (\d+) rows equal", text)) == [
        ("0", "10"),
        ("1", "9"),
    ]
