"""Draw docs/performance.png from the table of updates in docs/performance.md.

python -m benchmarks.plot
"""

import re
from itertools import takewhile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

PAGE_PATH = Path(__file__).parents[1] / "docs" / "performance.md"
COLOURS = "#1f6fb2", "#7fb2dc", "#d9822b", "#f0c08f"
LABEL_COLUMN_COUNT = 2  # the system and its baseline, before a column for each data set


def main() -> None:
    """Draw a bar for each system and data set."""
    text = PAGE_PATH.read_text().replace("`", "")
    lines = takewhile(bool, text[text.index("| Ratings a second |") :].splitlines())
    header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    figure = Figure(figsize=(9, 4.6), dpi=110, layout="constrained")
    axes = figure.subplots()
    positions = np.arange(len(rows))
    datasets = header[LABEL_COLUMN_COUNT:]
    for index, (dataset, colour) in enumerate(zip(datasets, COLOURS, strict=True)):
        matches = [re.search(r"([\d.]+)x", row[LABEL_COLUMN_COUNT + index]) for row in rows]
        ratios = np.array([float(match[1]) if match else np.nan for match in matches])
        bars = axes.barh(
            positions + 0.2 * index - 0.3,
            width=ratios - 1,
            height=0.2,
            left=1,
            color=colour,
            label=dataset,
        )
        axes.bar_label(bars, [match[0] if match else "" for match in matches], padding=3, size=8)
    axes.set(xscale="log", xlim=(1, 1000), xlabel="Times as many ratings a second")
    axes.set_xticks([1, 10, 100, 1000], ["1", "10", "100", "1,000"])
    axes.set_yticks(
        positions, [f"{system}\nagainst {baseline}" for system, baseline, *_ in rows], size=9
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=len(COLOURS), frameon=False)
    figure.savefig(PAGE_PATH.with_suffix(".png"))


if __name__ == "__main__":
    main()
