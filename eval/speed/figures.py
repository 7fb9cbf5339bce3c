"""The lines of the report."""

from typing import NamedTuple

from eval.tables import format_header, format_row

PLAIN = "Plain"


class Figure(NamedTuple):
    """One line of the report.

    Attributes:
        baseline_value: the baseline's value; None if it was not run.
        baseline: the baseline's name, if it is not the default one of the figure's benchmark.
    """

    name: str
    value: float
    baseline_value: float | None
    unit: str
    note: str = ""
    baseline: str | None = None


def format_figure_header(baseline: str) -> str:
    ratio = "Steered / plain" if baseline == PLAIN else "Speed-up"
    return format_header(["", "pcsteer", baseline, ratio, "Note"])


def format_figure(figure: Figure, baseline: str) -> str:
    baseline_cell = "not run"
    ratio = ""
    if figure.baseline_value is not None:
        baseline_cell = f"{_format_number(figure.baseline_value)} {figure.unit}"
    if figure.baseline_value:
        factor = figure.value / figure.baseline_value
        is_speed_up = baseline != PLAIN and figure.unit == "ms"
        ratio = _format_number(1 / factor if is_speed_up else factor) + "x"
    cell = f"{_format_number(figure.value)} {figure.unit}"
    return format_row([figure.name, cell, baseline_cell, ratio, figure.note])


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
