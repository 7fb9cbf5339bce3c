"""The table of scores and the plot."""

import io
from pathlib import Path

from matplotlib.figure import Figure

from eval.commongen.scoring import Scores
from eval.tables import format_table
from pc_core.files import write_atomically

_METRICS = {"BLEU-4": "bleu", "ROUGE-L": "rouge", "CIDEr": "cider"}
_HEADER = [*_METRICS, "SPICE", "Coverage", "Success", "Words"]

# For each line of the plot by name, the scores at each x.
type Curves = dict[str, dict[int, Scores]]


def format_scores(title: str, rows: dict[str, Scores]) -> str:
    def format_cells(scores: Scores) -> list[str]:
        *metrics, coverage, success, word_count = scores
        cells = ["not run" if value is None else f"{value:.2f}" for value in metrics]
        return [*cells, f"{coverage:.1f}%", f"{success:.1f}%", f"{word_count:.1f}"]

    return format_table(
        [title, *_HEADER], ([name, *format_cells(scores)] for name, scores in rows.items())
    )


def save_plot(panels: dict[str, Curves], path: Path) -> None:
    """Draw a row of the three metrics for each x axis."""
    figure = Figure((10, 2.8 * len(panels)), dpi=90, layout="constrained")
    grid = figure.subplots(len(panels), len(_METRICS), squeeze=False)
    for row, (label, curves) in zip(grid, panels.items(), strict=True):
        ticks = sorted({x for points in curves.values() for x in points})
        for axes, (metric, field) in zip(row, _METRICS.items(), strict=True):
            for name, points in curves.items():
                values = [getattr(scores, field) for scores in points.values()]
                axes.plot(list(points), values, marker="o", label=name)
            axes.set_xscale("log", base=2)
            axes.set_xticks(ticks, map(str, ticks))
            axes.set(xlabel=label, ylabel=metric)
            axes.grid(alpha=0.3)
        row[0].legend(fontsize="small")
    image = io.BytesIO()
    figure.savefig(image, format="png")
    write_atomically(path, image.getvalue())
