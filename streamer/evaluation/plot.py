"""Bar charts of evaluation results. matplotlib is an optional dependency."""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from streamer.errors import BadUsage, StreamerError
from streamer.evaluation.tuning_result import Tuning
from streamer.files.atomic_write import write_atomically
from streamer.formatting import format_value
from streamer.results import Evaluation, Replay
from streamer.types import FilePath

HIGHLIGHT_COLOUR = "#1f6fb2"
DEFAULT_COLOUR = "#a9b4bf"
ERROR_BAR_COLOUR = "#333333"
METRIC_TITLES = {
    "ndcg": "nDCG",
    "precision": "Precision",
    "recall": "Recall",
    "hit_rate": "Hit rate",
}


class _Panel(NamedTuple):
    """One metric, with a value and a margin of error for each bar."""

    title: str
    values: list[float]
    margins: list[float]


def validate_plot_path(output_path: FilePath) -> None:
    """Check that a plot can be written, before the evaluation starts.

    Raises:
        BadUsage: The extension is unsupported, or the directory does not exist.
        StreamerError: matplotlib is not installed.
    """
    path = Path(output_path)
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise BadUsage(
            f"--plot (plot=) must end with .png, .svg or .pdf, got {format_value(path.name)}"
        )
    if not path.parent.is_dir():
        raise BadUsage(
            f"--plot (plot=): the directory {format_value(str(path.parent))} does not exist"
        )
    if not find_spec("matplotlib"):
        raise StreamerError(
            "--plot (plot=) requires matplotlib. Run `pip install 'top5-streamer[plot]'`."
        )


def write_plot(result: Evaluation | Replay | Tuning, output_path: FilePath) -> None:
    """Write a chart with a panel for each metric and a bar for each row of `result`.

    Args:
        result: The live lists of a replay are highlighted, as are the choice of a tuning, the best
            model of an evaluation and the models that are statistically tied with it.
        output_path: The file to replace. Its extension selects the format.
    """
    from matplotlib.figure import Figure  # imported here: it is optional, and slow to import

    if isinstance(result, Replay):
        labels = [row.lists for row in result.results]
        is_highlighted = [label.endswith("live") for label in labels]
        caption = f"Held out: {result.split}."
    elif isinstance(result, Tuning):
        labels = [row.label + " (current)" * (row == result.current) for row in result.results]
        is_highlighted = [row == result.best for row in result.results]
        caption = f"The test period starts at {result.test.start}."
    else:
        caption = f"Held out: {result.split}."
        labels = [row.model for row in result.results]
        is_highlighted = [row.rivals_best for row in result.results]
    colours = [HIGHLIGHT_COLOUR if flag else DEFAULT_COLOUR for flag in is_highlighted]
    positions = range(len(labels))
    panels = _build_panels(result)

    width_inches = max(8, max(3, max(map(len, labels)) / 10) + 2.25 * len(panels))
    height_inches = 1.4 + 0.4 * len(labels)
    figure = Figure(figsize=(width_inches, height_inches), dpi=150, layout="constrained")
    panel_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, panel in zip(panel_axes, panels, strict=True):
        axes.barh(
            positions,
            panel.values,
            xerr=panel.margins,
            color=colours,
            ecolor=ERROR_BAR_COLOUR,
            height=0.6,
        )
        axes.set(title=f"{panel.title} at {result.k}", xlim=(0, None))
        axes.spines[["top", "right"]].set_visible(False)
    panel_axes[0].set_yticks(positions, labels, parse_math=False)
    panel_axes[0].invert_yaxis()
    figure.supxlabel(f"{caption} Error bars are 95% confidence intervals.", fontsize="small")
    with write_atomically(output_path) as temporary_path:
        figure.savefig(temporary_path)


def _build_panels(result: Evaluation | Replay | Tuning) -> list[_Panel]:
    if isinstance(result, Tuning):
        estimates_by_title = {
            "Selection: hit rate": [row.selection for row in result.results],
            "Test: hit rate": [row.test for row in result.results],
        }
        return [
            _Panel(
                title,
                values=[estimate.value for estimate in estimates],
                margins=[estimate.margin for estimate in estimates],
            )
            for title, estimates in estimates_by_title.items()
        ]
    if isinstance(result, Replay):
        hit_rates = [row.hit_rate for row in result.results]
        margins = [row.margin for row in result.results]
        return [_Panel("Hit rate", values=hit_rates, margins=margins)]
    panels = [
        _Panel(
            title,
            values=[getattr(row, metric) for row in result.results],
            margins=[row.margins[metric] for row in result.results],
        )
        for metric, title in METRIC_TITLES.items()
    ]
    coverages = [row.coverage for row in result.results]
    panels.append(_Panel("Coverage", values=coverages, margins=[0.0] * len(coverages)))
    return panels
