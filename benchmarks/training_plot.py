"""Plot Dice against training time."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from monai_pa.figures import create_figure

TICKS_S = (15, 30, 60, 300, 900, 3000)
STYLES_BY_METHOD = {
    "monai-pa": ("#0072B2", "o", "monai-pa: each seed, and their mean"),
    "BasicUNet": ("#009E73", "s", "BasicUNet"),
    "nnU-Net": ("#D55E00", "^", "nnU-Net, along a shortened schedule"),
}


def plot_dice_against_time(table: pd.DataFrame, classes: Sequence[str], stem: Path) -> None:
    with create_figure(stem, (3.6 * len(classes), 2.8), formats=("png",)) as figure:
        (axes_row,) = figure.subplots(1, len(classes), squeeze=False)
        for axes, class_name in zip(axes_row, classes, strict=True):
            for method, runs in table.groupby("method", sort=False):
                colour, marker, label = STYLES_BY_METHOD[method]
                means = runs.groupby("run")[["seconds", class_name]].mean().groupby("seconds").max()
                axes.plot(means.index, means[class_name], color=colour, linewidth=1, label=label)
                axes.scatter(runs["seconds"], runs[class_name], 12, colour, marker=marker)
            axes.set(
                title=class_name.capitalize(),
                xscale="log",
                xlabel="Training time (s)",
                ylabel="Dice on held-out images",
            )
            axes.grid(linewidth=0.3)
            ticks_s = [tick_s for tick_s in TICKS_S if tick_s < 2 * table["seconds"].max()]
            axes.set_xticks(ticks_s, map(str, ticks_s))
            axes.minorticks_off()
        figure.legend(*axes_row[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
