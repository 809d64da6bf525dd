"""The paper's Figures 3 to 7 and Tables 2 and 3."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from PIL import ImageColor

from monai_pa.figures import create_figure
from monai_pa.labels import CLASS_COLOURS, IGNORE_INDEX, LabelMap
from monai_pa.report.pages import format_score
from monai_pa.report.rendering import blend_colours, render_mask, render_modalities
from monai_pa.scan import Scan

ERROR_COLOURS = {"found": "#FFFFFF", "missed": "#00D0FF", "false": "#FF2BD6"}  # TP, FN and FP, by legend label
_FIGURE_WIDTH_IN = 7.2
_STRUCTURE_COLOURS = {"artery": CLASS_COLOURS["blood"], "vein": CLASS_COLOURS["water"], "skin": "#E69F00"}
# Paul Tol's colour-blind-safe "muted" scheme.
_SUBJECT_COLOURS = (
    *("#332288", "#CC6677", "#44AA99", "#DDCC77", "#88CCEE"),
    *("#882255", "#117733", "#999933", "#AA4499", "#555555"),
)
_SITE_MARKERS = "o^sDvP*X"
_SIDE_SIGNS = {"left": -1, "l": -1, "right": 1, "r": 1}


@dataclass(frozen=True)
class Panel:
    title: str
    image: np.ndarray  # uint8, (depth, x) or (depth, x, 3)
    spacing_mm: tuple[float, float] | None


def make_example_panels(
    scan: Scan, frame_index: int, masks: Mapping[str, np.ndarray], label_map: LabelMap
) -> list[Panel]:
    """Return a panel per modality, then one per item of ``masks``: (frame, depth, x) class indices, keyed by title."""
    images = render_modalities(scan, frame_index)
    images |= {title: render_mask(mask[frame_index], label_map) for title, mask in masks.items()}
    return [Panel(title, image, scan.spacing_mm) for title, image in images.items()]


def make_error_panel(
    background: Panel, reference: np.ndarray, predicted: np.ndarray, class_name: str, label_map: LabelMap
) -> Panel:
    """Return the greyscale ``background`` with the scored pixels of ``class_name`` in ``ERROR_COLOURS``.

    Args:
        reference, predicted: (depth, x) class indices of ``label_map``.
    """
    member_indices = [label_map.classes.index(member) for member in label_map.get_members(class_name)]
    unscored_indices = [IGNORE_INDEX]
    if class_name in label_map.tissue_subclasses:
        unscored_indices.append(label_map.classes.index("tissue"))
    is_reference = np.isin(reference, member_indices)
    is_predicted = np.isin(predicted, member_indices) & ~np.isin(reference, unscored_indices)
    palette = np.array([ImageColor.getrgb(colour) for colour in ERROR_COLOURS.values()])
    rgb = palette[np.where(is_reference, ~is_predicted, 2)]
    image = blend_colours(background.image // 2, rgb, 0.9 * (is_reference | is_predicted))
    return Panel(f"Errors in {class_name}", image, background.spacing_mm)


def save_panels(
    rows: Sequence[tuple[str, Sequence[Panel]]],
    label_map: LabelMap,
    stem: Path,
    *,
    simulated: bool,
    errors: bool = False,
) -> None:
    """Save a grid of example images with one legend (Figures 5 and 6) as ``<stem>.png`` and ``<stem>.pdf``.

    Args:
        rows: (title, panels) per row. The title may be empty.
        errors: if True, add ``ERROR_COLOURS`` to the legend.
    """
    column_count = max(len(panels) for _, panels in rows)
    first_panel = rows[0][1][0]
    depth, width = np.multiply(first_panel.image.shape[:2], first_panel.spacing_mm or 1)
    height_in = len(rows) * (_FIGURE_WIDTH_IN / column_count * min(depth / width, 2) * 0.9 + 0.55) + 0.55
    with create_figure(stem, (_FIGURE_WIDTH_IN, height_in), simulated=simulated) as figure:
        grid = figure.subplots(len(rows), column_count, squeeze=False)
        for row_axes, (title, panels) in zip(grid, rows, strict=True):
            for axes in row_axes[len(panels) :]:
                axes.set_axis_off()
            for axes, panel in zip(row_axes, panels, strict=False):
                depth, width = np.multiply(panel.image.shape[:2], panel.spacing_mm or 1)
                axes.imshow(panel.image, cmap="gray", extent=(0, width, depth, 0), interpolation="none")
                axes.set_title(panel.title, fontsize=7)
                axes.tick_params(labelsize=6, length=2, labelleft=axes is row_axes[0])
            axes = row_axes[0]
            axes.set_ylabel(f"Depth ({'mm' if panels[0].spacing_mm else 'pixels'})", fontsize=7)
            if title:  # an annotation outside the layout, because a long title spans the whole row
                axes.set_title(f"\n{panels[0].title}", fontsize=7)
                axes.annotate(title, (0, 1), (0, 15), "axes fraction", "offset points", weight="bold", in_layout=False)
        legend = [*zip(label_map.classes, label_map.colours, strict=True), *(ERROR_COLOURS.items() if errors else ())]
        handles = [Patch(facecolor=colour, edgecolor="0.3", linewidth=0.4) for _, colour in legend]
        figure.legend(handles, [name for name, _ in legend], loc="outside lower center", ncols=min(len(legend), 7))


def save_spectra_figure(
    comparison: pd.DataFrame, stem: Path, formats: tuple[str, ...] = ("png", "pdf"), *, simulated: bool
) -> None:
    """Plot ``comparison``, a table from ``compare_with_literature`` (Figure 3), and save it as ``<stem>.<format>``."""
    structures = comparison.groupby("structure", sort=False)
    with create_figure(stem, (2.4 * len(structures), 2.5), formats, simulated=simulated) as figure:
        row_axes = figure.subplots(1, len(structures), sharey=True, squeeze=False)[0]
        for axes, (structure, table) in zip(row_axes, structures, strict=True):
            wavelengths_nm, colour = table["wavelength_nm"], _STRUCTURE_COLOURS[structure]
            axes.fill_between(wavelengths_nm, table["q1"], table["q3"], color=colour, alpha=0.25, linewidth=0)
            axes.plot(wavelengths_nm, table["mean"], color=colour, label="labels: mean, quartiles")
            axes.plot(wavelengths_nm, table["literature"], "k--", linewidth=1, label=table["absorber"].iloc[0])
            axes.set(title=structure.capitalize(), xlabel="Wavelength (nm)")
            axes.legend(loc="upper right", fontsize=7)
        row_axes[0].set(ylabel="Signal over its mean", ylim=(0, 1.3 * comparison[["q3", "literature"]].max(axis=None)))


def save_distributions(
    tables: Mapping[str, pd.DataFrame], display_names: Mapping[str, str], stem: Path, *, simulated: bool
) -> None:
    """Save violin plots of the per-image Dice (Figures 4 and 7) as ``<stem>.png`` and ``<stem>.pdf``.

    Args:
        tables: per panel title, a table with the columns ``combination``, ``subject``, ``site``, ``side`` and ``dice``.
        display_names: the tick label per combination, in plot order.
    """
    all_scores, count = pd.concat(tables.values()), len(display_names)
    colours = dict(zip(sorted(set(all_scores["subject"])), cycle(_SUBJECT_COLOURS)))
    markers = dict(zip(sorted(set(all_scores["site"])), cycle(_SITE_MARKERS)))
    with create_figure(stem, (_FIGURE_WIDTH_IN, 1.9 * len(tables) + 0.6), simulated=simulated) as figure:
        column_axes = figure.subplots(len(tables), 1, sharex=True, squeeze=False)[:, 0]
        for axes, (title, table) in zip(column_axes, tables.items(), strict=True):
            for index, combination in enumerate(display_names):
                _plot_distribution(axes, index, table[table["combination"] == combination], colours, markers)
            axes.set(title=title, ylabel="Dice", xlim=(-0.55, count - 0.45), xticks=range(count))
            axes.set_ylim(max(axes.get_ylim()[0], -0.03), min(axes.get_ylim()[1], 1.03))
            axes.grid(axis="y", linewidth=0.3)
        suffix = "\nleft | right" if all_scores["side"].str.lower().isin(_SIDE_SIGNS).any() else ""
        column_axes[-1].set_xticklabels([name + suffix for name in display_names.values()])
        has_unique_colours = len(colours) <= len(_SUBJECT_COLOURS)
        legend = {subject: ("o", colour) for subject, colour in colours.items() if subject and has_unique_colours}
        legend |= {f"{site} ": (marker, "black") for site, marker in markers.items() if site}
        handles = [Line2D([], [], marker=marker, color=colour, ls="", ms=4) for marker, colour in legend.values()]
        if handles:
            figure.legend(handles, legend, loc="outside lower center", ncols=min(len(legend), 7))


def _plot_distribution(
    axes: Axes, position: int, table: pd.DataFrame, colours: Mapping[str, str], markers: Mapping[str, str]
) -> None:
    axes.axvline(position, color="black", linewidth=0.5)
    rng = np.random.default_rng(0)
    for side_sign, scores in table.groupby(table["side"].str.lower().map(_SIDE_SIGNS).fillna(0)):
        dice = scores["dice"].to_numpy()
        if len(dice) > 2 and np.ptp(dice) > 0:
            side = {-1: "low", 0: "both", 1: "high"}[side_sign]
            for body in axes.violinplot([dice], [position], widths=0.85, showextrema=False, side=side)["bodies"]:  # type: ignore[attr-defined, arg-type]
                body.set(facecolor="0.85", alpha=1)
        jittered = scores.assign(x=position + side_sign * 0.17 + rng.uniform(-0.11, 0.11, len(scores)))
        for site, points in jittered.groupby("site"):
            point_colours = points["subject"].map(colours)
            axes.scatter(points["x"], points["dice"], 9, point_colours, marker=markers[site], linewidths=0, zorder=3)


def save_results_table(results: pd.DataFrame, display_names: Mapping[str, str], footnote: str, stem: Path) -> None:
    """Typeset the scores (Tables 2 and 3) above ``footnote``, as ``<stem>.png`` and ``<stem>.pdf``.

    Args:
        results: a row per ``metric``, ``class`` and combination, with ``value`` and ``published_on_people``.
        display_names: the column heading per combination, in the order of ``results``.
    """
    cells = [["Score", "Class", *display_names.values()]]
    for (metric, class_name), rows in results.groupby(["metric", "class"], sort=False):
        texts = [
            format_score(value, ".2f") + ("" if pd.isna(published) else f" ({published:.2f})")
            for value, published in zip(rows["value"], rows["published_on_people"], strict=True)
        ]
        cells.append(["Dice" if metric == "dice" else "TPR", class_name, *texts])
    with create_figure(stem, (_FIGURE_WIDTH_IN, 0.2 * len(cells) + 0.55)) as figure:
        axes = figure.subplots()
        axes.set_axis_off()
        table = axes.table(cells, cellLoc="left", bbox=(0, 0, 1, 1))  # type: ignore[arg-type]
        table.auto_set_font_size(False)
        for (row, _), cell in table.get_celld().items():
            is_last_of_metric = row == len(cells) - 1 or cells[row][0] != cells[row + 1][0]
            cell.visible_edges = ("T" if row == 0 else "") + ("B" if is_last_of_metric else "")
            cell.set_linewidth(0.6)
        figure.supxlabel(textwrap.fill(footnote, 135), fontsize=7, x=0.01, ha="left")
