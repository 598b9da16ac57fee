import pytest

from tests.emulator.card import emulated_card


@pytest.fixture
def card():
    with emulated_card() as card:
        yield card


@pytest.fixture
def backend(card):
    return card.backend
