"""Laying out a table as plain text for a terminal."""


def align_columns(rows: list[list[str]]) -> list[str]:
    """Join each row's cells into a line, padded so that the columns line up."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return lines
