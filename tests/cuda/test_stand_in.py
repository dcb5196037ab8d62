"""The `cuda` back end without a GPU: its own Python code, on a stand-in driver."""

import pytest

from helpers import REPOSITORY, native_programs, run_python

pytestmark = pytest.mark.needs("emulator")


def on_the_stand_in(*arguments, **environment):
    return run_python(*arguments, LD_LIBRARY_PATH=str(native_programs()), **environment)


@pytest.mark.parametrize(
    "files",
    [
        "cuda/stand_in",
        "contract/test_views.py contract/test_prepare.py contract/test_concurrency.py "
        "contract/test_features.py contract/test_lowering.py tools/test_pitfalls.py",
        "contract/test_block_properties.py",
    ],
    ids=["device arrays", "host arrays", "blocks"],
)
def test_the_cuda_back_end_passes_its_tests(files):
    paths = [REPOSITORY / "tests" / name for name in files.split()]
    options = ["-q", "-pno:cacheprovider", "--stand-in-driver", "--backends=cuda", "--require=cuda"]
    result = on_the_stand_in("-m", "pytest", *options, *paths)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr


@pytest.mark.parametrize(
    ("variable", "message"),
    [
        ("STAND_IN_OLD_DRIVER", "needs a driver for CUDA 13.0 or later, but this one is for 12.8"),
        ("STAND_IN_NO_GPU", "did not start: CUDA_ERROR_NO_DEVICE"),
    ],
)
def test_info_says_what_is_wrong_with_the_driver(variable, message):
    assert message in on_the_stand_in("-m", "voxconv", "info", **{variable: "1"}).stdout
