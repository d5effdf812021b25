import pytest
import torch

from nybble.backends.reference.backend import ReferenceBackend


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def reference():
    return ReferenceBackend()


@pytest.fixture
def interpreted(monkeypatch):
    """Plugs in cards of these capabilities. A process that compiles for a real card cannot interpret too."""
    if torch.cuda.device_count():
        pytest.skip("for interpreted cards")
    from tests.support.cuda.interpreted_card import plug_in

    return lambda *capabilities, **options: plug_in(monkeypatch.setattr, *capabilities, **options)
