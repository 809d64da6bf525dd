"""Delay-and-sum and the paper's preprocessing, without torch. Numba and SciPy are imported on first use."""

from monai_pa.reconstruction.alignment import align_modalities
from monai_pa.reconstruction.autofocus import SPEEDS_M_S, estimate_phase, estimate_speed_of_sound
from monai_pa.reconstruction.beamforming import SignalKind, delay_and_sum
from monai_pa.reconstruction.filtering import BAND_HZ, clean_signals, estimate_band_hz
from monai_pa.reconstruction.geometry import (
    Couplant,
    Field,
    Grid,
    Probe,
    compute_focal_length_mm,
    fit_circle_centre,
    intersect_fields,
    is_enclosing,
    is_straight,
)
from monai_pa.reconstruction.preprocessing import (
    SECTION_COUNT,
    Series,
    compute_energy_weights,
    crop_images,
    find_sharpest_section,
    resample_images,
    resample_labels,
    split_into_sections,
)

__all__ = [
    "BAND_HZ",
    "SECTION_COUNT",
    "SPEEDS_M_S",
    "Couplant",
    "Field",
    "Grid",
    "Probe",
    "Series",
    "SignalKind",
    "align_modalities",
    "clean_signals",
    "compute_energy_weights",
    "compute_focal_length_mm",
    "crop_images",
    "delay_and_sum",
    "estimate_band_hz",
    "estimate_phase",
    "estimate_speed_of_sound",
    "find_sharpest_section",
    "fit_circle_centre",
    "intersect_fields",
    "is_enclosing",
    "is_straight",
    "resample_images",
    "resample_labels",
    "split_into_sections",
]
