"""Score a bundle or a directory of masks, for ``monai-pa evaluate`` and ``evaluate.json``."""

from monai_pa.evaluation.metrics import SCORING_NOTE
from monai_pa.evaluation.outputs import INTERNAL_COLUMNS, Evaluation, describe_sample, save_ranked_cases
from monai_pa.evaluation.scoring import TOLERANCE_MM, Evaluator, Scoring
from monai_pa.evaluation.statistics import INTERVAL_NOTE, compute_paired_differences, rank_cases

__all__ = [
    "INTERNAL_COLUMNS",
    "INTERVAL_NOTE",
    "SCORING_NOTE",
    "TOLERANCE_MM",
    "Evaluation",
    "Evaluator",
    "Scoring",
    "compute_paired_differences",
    "describe_sample",
    "rank_cases",
    "save_ranked_cases",
]
