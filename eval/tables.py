"""Markdown tables."""

from collections.abc import Iterable, Sequence


def format_row(cells: Iterable[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def format_header(columns: Sequence[str]) -> str:
    """Return the first two lines of a table. All columns but the first are aligned right."""
    return f"{format_row(columns)}\n{format_row(['---'] + ['--:'] * (len(columns) - 1))}"


def format_table(columns: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    return "\n".join([format_header(columns), *map(format_row, rows)]) + "\n"
