"""Wavelength lists and absorption spectra.

``absorption.csv`` holds absorption coefficients in 1/cm from 600 to 1300 nm, interpolated linearly from:

- oxy- and deoxyhaemoglobin: S. Prahl's compilation (data of Gratzer and Kollias), as whole blood at 150 g/L
- the same columns with the suffix ``_cope``: M. Cope's thesis (UCL, 1991), at 150 g/L, defined from 650 to 1042 nm
- water: Segelstein 1981
- heavy water: Kedenburg et al., Optical Materials Express 2:1588, 2012
- fat: van Veen et al., OSA BIOMED 2004
- melanin: the melanosome's interior, 1.7e12 * nm^-3.48 (Jacques)
- collagen: the tables published with Else et al., "The confounding effects of skin colour in photoacoustic imaging"
  (BohndiekLab/PAISKINTONE), which cite no primary source
- icg: indocyanine green from PATATO, defined from 660 nm and zero from 890 nm; unitless, with a peak of 1

An empty cell is undefined. Above 1000 nm, Prahl's haemoglobin and water continue with Else's tables (water steps up by
10 % there), and heavy water is undefined. Above 1098 nm, the values for fat are digitised roughly from a plot.
"""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from monai_pa.errors import InputError

PAPER_WAVELENGTHS_NM = tuple(float(wavelength_nm) for wavelength_nm in range(700, 951, 10))
ABSORPTION_RANGE_NM = (600.0, 1300.0)
UNMIXING_RANGE_NM = (600.0, 1000.0)  # at longer wavelengths, water and fat dominate haemoglobin
MAX_WAVELENGTHS = 1024


@cache
def _load_absorption_table() -> np.ndarray:
    return np.genfromtxt(Path(__file__).with_name("absorption.csv"), delimiter=",", names=True)


def get_absorption_per_cm(absorber: str, wavelengths_nm: Sequence[float] | np.ndarray) -> np.ndarray:
    """Interpolate the column ``absorber`` of ``absorption.csv``. Outside its range, return the nearest value."""
    table = _load_absorption_table()
    defined_rows = table[np.isfinite(table[absorber])]
    return np.interp(wavelengths_nm, defined_rows["wavelength_nm"], defined_rows[absorber])


def parse_wavelengths(value: Any, source: object) -> tuple[float, ...]:
    """Parse "700:950:10", "700,750", a number or a list, in nm or m, to unsorted nm. Errors name ``source``."""
    try:
        if isinstance(value, str) and ":" in value:
            first, last, step = map(float, value.split(":"))
            count = min(int(abs((last - first) / step) + 1e-6), MAX_WAVELENGTHS) + 1
            numbers = first + np.copysign(step, last - first) * np.arange(count)
        else:
            numbers = np.array(value.replace(",", " ").split() if isinstance(value, str) else value, float).ravel()
    except ValueError, TypeError, ArithmeticError:
        numbers = np.empty(0)
    wavelengths_nm = np.round(numbers * 1e9 if (numbers < 1e-4).all() else numbers, 3)
    if not 0 < len(wavelengths_nm) <= MAX_WAVELENGTHS or not is_in_range(wavelengths_nm, (100, 20_000)).all():
        raise InputError(
            f"{source}: {str(value)[:80]} is not a list of at most {MAX_WAVELENGTHS} wavelengths in nanometres or "
            "metres. Write it like 700:950:10 or 700,750,800."
        )
    return tuple(wavelengths_nm.tolist())


def format_wavelengths(wavelengths_nm: Sequence[float]) -> str:
    return ", ".join(f"{wavelength_nm:g}" for wavelength_nm in wavelengths_nm) + " nm"


def get_haemoglobin_per_cm(wavelengths_nm: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return the absorption of whole blood as (2, wavelength): fully oxygenated, then fully deoxygenated."""
    return np.stack([get_absorption_per_cm(name, wavelengths_nm) for name in ("oxyhaemoglobin", "deoxyhaemoglobin")])


def find_nearest_indices(candidates_nm: np.ndarray, wavelengths_nm: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return the index of the nearest candidate for each wavelength. Ties select the lower index."""
    return np.abs(candidates_nm[:, None] - np.asarray(wavelengths_nm)).argmin(axis=0)


def is_in_range(wavelengths_nm: np.ndarray, range_nm: Sequence[float] = UNMIXING_RANGE_NM) -> np.ndarray:
    return (wavelengths_nm >= range_nm[0]) & (wavelengths_nm <= range_nm[1])
