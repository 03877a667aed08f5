"""How a measured figure is printed."""

import pytest

from distquant.base.figures import figure


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (12.5, "12.5000"),
        (0.07131, "0.0713"),
        (0.001, "0.0010"),
        (0.000321, "0.00032"),
        (-0.00004, "-4.0e-05"),
        (1.23e-9, "1.2e-09"),
        (0.0, "0"),
        (float("inf"), "inf"),
    ],
)
def test_a_figure_keeps_two_significant_digits(value, text):
    assert figure(value) == text
