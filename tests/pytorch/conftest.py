import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def seeded_and_with_no_compiled_code():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def fused_at_any_size(monkeypatch):
    monkeypatch.setattr("voxconv.torch._fusion.size.MIN_TO_FUSE", 0)
