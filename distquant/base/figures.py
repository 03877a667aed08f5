"""Printing a measured figure, such as a KL or its error."""

_FEWEST_UNITS = 10  # A figure keeps two significant digits, so it is ten units of its last place.


def figure(value: float, decimals: int = 4) -> str:
    """Format a figure with this many decimals, or with two significant digits if it needs more.

    So 0.12345 gives `0.1235`, 0.000321 gives `0.00032`, and 0.0000012 gives `1.2e-06`. Only zero
    itself is printed as `0`.
    """
    if value == 0:
        return "0"
    if abs(value) * 10**decimals < _FEWEST_UNITS:
        return f"{value:#.2g}"
    return f"{value:.{decimals}f}"
