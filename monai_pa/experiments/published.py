"""The scores of the paper's Tables 2 and 3, which were measured on human volunteers.

From J. Gröhl, M. Schellenberg et al., "Semantic segmentation of multispectral photoacoustic images using deep
learning", 2021. The paper calls the MLP an FCNN.
"""

import math

DISPLAY_NAMES = {
    "unet_pa": "U-Net PA",
    "unet_paus": "U-Net PAUS",
    "unet_us": "U-Net US",
    "mlp_pa": "MLP PA",
    "mlp_paus": "MLP PAUS",
}

# Each row is in the order of DISPLAY_NAMES. The test images of the robustness experiment contained no artefact.
_SCORES = {
    ("feasibility", "dice"): {
        "blood": (0.66, 0.70, 0.23, 0.40, 0.44),
        "skin": (0.88, 0.89, 0.88, 0.78, 0.80),
        "tissue": (0.98, 0.98, 0.98, 0.88, 0.90),
        "membrane": (0.91, 0.92, 0.92, 0.76, 0.83),
        "gel": (0.85, 0.87, 0.87, 0.72, 0.78),
        "water": (0.99, 0.99, 0.99, 0.61, 0.72),
        "artefact": (0.48, 0.59, 0.59, 0.05, 0.07),
    },
    ("feasibility", "tpr"): {
        "blood": (0.68, 0.74, 0.20, 0.35, 0.39),
        "skin": (0.92, 0.93, 0.92, 0.79, 0.83),
        "tissue": (0.99, 0.98, 0.99, 0.96, 0.96),
        "membrane": (0.92, 0.94, 0.94, 0.75, 0.84),
        "gel": (0.84, 0.86, 0.85, 0.68, 0.72),
        "water": (0.99, 0.99, 0.99, 0.50, 0.64),
        "artefact": (0.41, 0.53, 0.52, 0.02, 0.04),
    },
    ("robustness", "dice"): {
        "blood": (0.49, 0.63, 0.00, 0.39, 0.35),
        "skin": (0.86, 0.88, 0.85, 0.74, 0.74),
        "tissue": (0.99, 0.99, 0.98, 0.89, 0.90),
        "membrane": (0.88, 0.91, 0.92, 0.78, 0.85),
        "gel": (0.83, 0.85, 0.85, 0.65, 0.72),
        "water": (0.99, 0.99, 0.99, 0.52, 0.62),
    },
    ("robustness", "tpr"): {
        "blood": (0.60, 0.69, 0.00, 0.48, 0.48),
        "skin": (0.89, 0.88, 0.84, 0.70, 0.68),
        "tissue": (0.98, 0.98, 0.98, 0.97, 0.96),
        "membrane": (0.89, 0.93, 0.94, 0.74, 0.85),
        "gel": (0.82, 0.83, 0.83, 0.55, 0.60),
        "water": (0.99, 0.99, 0.99, 0.38, 0.50),
    },
}


def get_published_score(experiment: str, metric: str, class_name: str, combination: str) -> float:
    """Return the paper's score, or NaN if it reports none for ``class_name``."""
    row = _SCORES[experiment, metric].get(class_name)
    return row[list(DISPLAY_NAMES).index(combination)] if row else math.nan
