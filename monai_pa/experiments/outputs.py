"""Write the results of an experiment as the paper's tables and figures."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from monai_pa import evaluation, report
from monai_pa.datalists import DataList, compare_with_literature, compute_label_spectra, map_cases
from monai_pa.experiments.published import DISPLAY_NAMES, get_published_score
from monai_pa.io import Manifest, write_csv

log = logging.getLogger(__name__)

type Evaluations = Mapping[str, evaluation.Evaluation]

PAPER_NUMBERS = {"feasibility": (2, 4), "robustness": (3, 7)}  # The paper's results table and distribution figure.
PUBLISHED_NOTE = (
    "The paper's values (Gröhl, Schellenberg et al., 2021) were measured on people, on data that is not public. They "
    "are not comparable with a simulation, or with scores on any other data."
)


def write_experiment(evaluations: Evaluations, data: DataList, directory: Path, settings: Mapping[str, Any]) -> Path:
    """Write the tables, figures and report of an experiment.

    Args:
        evaluations: the results by built-in bundle name.
        data: a data list whose test split contains the scored cases.
        directory: the output directory.
        settings: "experiment", "site", "folds", and any other settings to show in the report.

    Returns:
        The path of ``report.html``.
    """
    results = _build_results_table(settings["experiment"], evaluations)
    source = "simulated scans" if data.simulated else "this study"
    with Manifest(directory, "experiment").stage_files() as staging:
        _write_outputs(evaluations, results, data, source, staging, settings)
    dice = results[results["metric"] == "dice"].pivot_table("value", "class", "combination", sort=False, dropna=False)
    log.info(f"\nDice on {source}:\n{dice.to_string(float_format=report.format_score, na_rep='N/A')}")
    log.info(f"The report is {directory / 'report.html'}")
    return directory / "report.html"


def _write_outputs(
    evaluations: Evaluations, results: pd.DataFrame, data: DataList, source: str, directory: Path, settings: Mapping
) -> None:
    table_number, figure_number = PAPER_NUMBERS[settings["experiment"]]
    names = {combination: DISPLAY_NAMES[combination] for combination in evaluations}
    tables = [result.scores.assign(combination=combination) for combination, result in evaluations.items()]
    scores = pd.concat(tables, ignore_index=True)
    differences = evaluation.compute_paired_differences(scores)
    write_csv(scores.drop(columns=evaluation.INTERNAL_COLUMNS), directory / "scores.csv")
    write_csv(results.assign(simulated=data.simulated), directory / f"table{table_number}.csv")
    write_csv(differences, directory / "differences.csv")
    table_caption = f"Scores on {source}, with the paper's in brackets. {PUBLISHED_NOTE}"
    report.save_results_table(results, names, table_caption, directory / f"table{table_number}")

    primary = "unet_paus" if "unet_paus" in evaluations else next(iter(evaluations))
    ranked_by = evaluation.save_ranked_cases(evaluations[primary], data, data.test, directory / "figure6")
    distributions = _collect_dice_distributions(scores, ranked_by)
    report.save_distributions(distributions, names, directory / f"figure{figure_number}", simulated=data.simulated)
    _save_median_case(evaluations, primary, data, directory / "figure5")
    captions = {
        figure_number: "Dice of each image, with its density in grey.",
        5: f"The median image by Dice for {ranked_by} of {names[primary]}.",
        6: f"The best, median and worst image by Dice for {ranked_by} of {names[primary]}.",
    }
    spectra = map_cases(data, data.test, ("pa", "us"), lambda _, scan, __: compute_label_spectra(scan, data.label_map))
    comparison = compare_with_literature(pd.concat(spectra))
    if not comparison.empty:
        write_csv(comparison, directory / "figure3.csv")
        report.save_spectra_figure(comparison, directory / "figure3", simulated=data.simulated)
        captions[3] = "Mean spectra under the test images' labels, against absorption in the literature."

    design = "The models are tested on unseen subjects."
    if settings["site"]:
        design = f"The models never saw the site {settings['site']}, and are tested on it."
    if settings["folds"]:
        design += f" Subjects are cross-validated in {settings['folds']} folds."
    report.write_page(
        "experiment.html",
        directory / "report.html",
        kind=settings["experiment"],
        files=sorted(path.name for path in directory.glob("*.csv")),
        design=design,
        simulated=data.simulated,
        sample=evaluation.describe_sample(scores),
        table_number=table_number,
        names=names,
        results=results,
        notes=[PUBLISHED_NOTE, evaluation.SCORING_NOTE, evaluation.INTERVAL_NOTE],
        figures={f"figure{number}": f"Figure {number}. {caption}" for number, caption in sorted(captions.items())},
        differences=differences,
        settings={"data": data.path.name} | {name: value for name, value in settings.items() if value is not None},
    )


def _build_results_table(experiment: str, evaluations: Evaluations) -> pd.DataFrame:
    rows = []
    for metric in ("dice", "tpr"):
        for combination, result in evaluations.items():
            for row in result.summary.to_dict("records"):
                estimate = row[metric], row[f"{metric}_low"], row[f"{metric}_high"]
                published_score = get_published_score(experiment, metric, row["class"], combination)
                rows.append((metric, row["class"], combination, *estimate, published_score))
    return pd.DataFrame(rows, columns=["metric", "class", "combination", "value", "low", "high", "published_on_people"])


def _collect_dice_distributions(scores: pd.DataFrame, ranked_by: str) -> dict[str, pd.DataFrame]:
    """Return the per-image Dice for each panel of the distribution figure, by panel title."""
    scored = scores.dropna(subset="dice")
    image_means = scored.groupby(["combination", "id", "subject", "site", "side"])["dice"].mean().reset_index()
    panels = {"Mean over the classes in each image": image_means}
    for class_name in (ranked_by, "skin"):
        if not (table := scored[scored["class"] == class_name]).empty:
            panels[class_name.capitalize()] = table
    return panels


def _save_median_case(evaluations: Evaluations, primary: str, data: DataList, stem: Path) -> None:
    """Save a figure of every model's mask for the image with the median Dice of the model ``primary``."""
    ranked_by, rows_by_rank = evaluation.rank_cases(evaluations[primary].scores)
    median = rows_by_rank["median"]
    scan, reference = data.load(next(case for case in data.test if case.id == median["case"]))
    masks = {"Reference": reference}
    for combination, result in evaluations.items():
        dice = result.scores.set_index(["id", "class"]).loc[(median["id"], ranked_by), "dice"]
        masks[f"{DISPLAY_NAMES[combination]}: {ranked_by} Dice {dice:.2f}"] = result.masks[median["case"]]
    panels = report.make_example_panels(scan, median["frame"], masks, data.label_map)
    figure_rows = [("", panels[start : start + 3]) for start in range(0, len(panels), 3)]
    report.save_panels(figure_rows, data.label_map, stem, simulated=data.simulated)
