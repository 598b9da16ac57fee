import pytest

from fox_agent.evaluation.formatting import figure, signed


@pytest.mark.parametrize(("trades", "text"), [(0, "0"), (0.5, "0.5"), (1234.0, "1,234")])
def test_a_mean_number_of_trades_is_not_rounded_to_none(trades, text):
    assert figure(trades, "trades") == text


def test_a_difference_has_three_digits_and_no_exponent():
    shown = [signed(value) for value in (-141.2, 3612.0, 0.07249)]
    assert shown == ["-141", "+3,610", "+0.0725"]
