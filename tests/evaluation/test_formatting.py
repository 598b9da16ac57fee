import pytest

from fox_agent.evaluation.formatting import figure


@pytest.mark.parametrize(("trades", "text"), [(0, "0"), (0.5, "0.5"), (1234.0, "1,234")])
def test_a_mean_number_of_trades_is_not_rounded_to_none(trades, text):
    assert figure(trades, "trades") == text
