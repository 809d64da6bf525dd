"""Settings of the simulated scanner. The defaults reproduce the paper's images. SD is standard deviation."""

import math
from dataclasses import dataclass
from typing import Literal

from monai_pa.errors import InputError
from monai_pa.reconstruction import Grid, SignalKind
from monai_pa.scan import PAPER_PIXEL_MM, PAPER_SHAPE
from monai_pa.spectra import ABSORPTION_RANGE_NM, PAPER_WAVELENGTHS_NM

OVERSAMPLING = 2
"""The tissue grid is this many times finer than the image grid, so that the pixel lattice causes no ringing."""


@dataclass(frozen=True)
class UltrasoundLook:
    """Appearance of the US image. Echo levels are in decibels relative to muscle."""

    scale: Literal["decibels", "8-bit"] = "decibels"  # unit of the pixel values
    fluid_db: float = -14.0  # clutter in the coupling fluid, at the sides of the field
    ringing_db: float = -2.0  # ringing just above the membrane
    gel_db: float = 2.0  # the minimum between the membrane and the skin
    edge_fade_db: float = 9.0  # loss of the bright interfaces at both sides of the field
    resolution_mm: tuple[float, float] = (0.10, 0.26)  # SD of the point spread function, as (depth, x)
    fluid_centre_drop_db: float = 14.0  # reduction of fluid_db at the centre of the field
    ringing_decay_mm: float = 0.8  # 1/e decay length of the ringing
    ringing_period_mm: tuple[float, float] = (0.4, 0.6)  # (min, max)
    membrane_db: float = 19.0
    skin_db: float = 16.0
    dermis_db: float = 7.0
    upper_dermis_drop_db: float = 0.0  # darkens the upper dermis, so that the lower dermis forms a third line
    fat_db: float = -3.0
    fascia_db: float = 8.0
    texture_db: float = 4.5  # SD of the coarse texture of fat and muscle
    attenuation_db_mm: float = 0.3
    lumen_drop_db: float = 18.0  # echo reduction in a large vessel
    air_clutter_db: tuple[float, float] = (-14.0, -5.0)  # (min, max) of the clutter where coupling is lost
    reverberation_decay_mm: float = 0.7  # 1/e decay length of the membrane's reverberations where coupling is lost
    reverberation_db: float = 0.0  # level of those reverberations, relative to the membrane
    reverberation_period: float = 2.0  # in membrane thicknesses
    uncoupled_gain_db: float = -math.inf  # gain of the body's echo where coupling is lost
    coupling_transition_mm: float = 0.8  # SD of the lateral transition from coupled to uncoupled
    membrane_core_drop_db: float = 0.0  # darkens the membrane between its two surfaces
    compounding_count: int = 3  # number of speckle patterns that are averaged
    specular_fraction: float = 0.0  # speckle-free fraction of the echo of the probe and the skin
    sidelobe_gain: float = 0.03  # power relative to the main lobe


@dataclass(frozen=True)
class Optics:
    """The illumination, and the absorbers along the light path."""

    fluid_path_cm: float = 4.2  # heavy water between the light source and the membrane, from SIMPA's probe model
    h2o_fraction: float = 0.03  # fraction of ordinary water in that fluid
    beam_sd_mm: tuple[float, float] = (13.0, 18.0)  # (min, max), along x
    membrane_absorption: float = 4.0  # relative to fat: the polymer's C-H bonds also absorb near 930 nm
    membrane_pigment_fraction: float = 0.0  # volume fraction of a melanin-like absorber
    uncoupled_gain: float = 0.0  # fraction of the body's PA signal that is detected where coupling is lost
    gel_absorption: float = 1.0  # relative to water
    has_uniform_pad: bool = False  # membrane and gel absorb as one slab, brighter than light skin beyond 1000 nm
    hair_pigmentation: float = 1.0  # relative to the darkest hair
    fluence_exponent: float = 1.0  # below 1 models clearer tissue, above 1 more turbid tissue
    vessel_shadow_fraction: float = 1.0  # fraction of a vessel's absorption that reduces the fluence
    log_blood_sd: float = 0.6  # SD of the log blood fraction of tissue, which models unresolved vessels


@dataclass(frozen=True)
class Aperture:
    """A scanner that is modelled by its spatial frequency response instead of by detector elements."""

    half_angle: float = 1.0  # acceptance angle from the depth axis, in radians
    low_cut_per_mm: float = 0.02  # in cycles; near 0 for a model-based reconstruction, in which muscle is bright
    blur_mm: tuple[float, float] = (0.08, 0.12)  # SD of the point spread function, as (depth, x)
    phase: float = 0.0  # in radians: a thin absorber is a single peak at 0, and bipolar at pi / 2
    noise: float = 0.02  # relative to the brightest signal below the skin
    damping_mm: float = 0.0  # tissue and probe attenuate this acoustic wavelength by 1/e, and shorter ones more
    ringing_per_mm: float = 0.0  # in cycles: cutoff of a second-order high-pass, which undershoots next to the skin
    lag: float = 0.0  # uncorrected fraction of that filter's delay; at 1, undershoot and streaks lie below the source


@dataclass(frozen=True)
class Scanner:
    """The field of view, the wavelengths and the reconstruction of simulated scans.

    Attributes:
        shape: (depth, x) in pixels.
        membrane_depth_mm: (min, max) depth of the membrane's inner surface.
        detector_low_cut_hz: lower cutoff of the detectors' response; reduce it for a wide-band image.
        band_hz: passband of the reconstruction.
        noise: SD of each raw sample, in the unit of the signals.
        misregistration_mm: SD of the depth offset between the PA and US images.
        membrane_mm, gel_mm: (min, max) thickness. With (0, 0) for both, the limb lies in a water bath.
        aperture: if set, replaces the detector arc and delay-and-sum, including their cutoff, passband and noise.
        visible_contrast: a vessel's 90th percentile over the median at its depth, at which half of them are labelled.

    Raises:
        InputError: if a wavelength is outside the range of the absorption spectra.
    """

    shape: tuple[int, int] = PAPER_SHAPE
    pixel_mm: float = PAPER_PIXEL_MM
    wavelengths_nm: tuple[float, ...] = PAPER_WAVELENGTHS_NM
    membrane_depth_mm: tuple[float, float] = (1.5, 3.5)
    reconstruction: SignalKind = "envelope"
    detector_low_cut_hz: float = 0.5e6
    band_hz: tuple[float, float] = (0.05e6, 4e6)
    noise: float = 0.16
    misregistration_mm: float = 0.07
    ultrasound: UltrasoundLook = UltrasoundLook()
    membrane_mm: tuple[float, float] = (0.5, 0.75)
    gel_mm: tuple[float, float] = (0.25, 0.8)
    optics: Optics = Optics()
    aperture: Aperture | None = None
    visible_contrast: float = 1.8

    def __post_init__(self) -> None:
        low, high = ABSORPTION_RANGE_NM
        if invalid_nm := [float(nm) for nm in self.wavelengths_nm if not low <= nm <= high]:
            raise InputError(f"wavelengths_nm: no absorption data for {invalid_nm}. Use {low:g} to {high:g} nm.")

    def make_grid(self, oversampling: int = 1) -> Grid:
        """Return the pixel centres, with depth 0 at the upper edge of the field and x = 0 at its centre."""
        height, width = (size * oversampling for size in self.shape)
        step_mm = self.pixel_mm / oversampling
        return Grid((height, width), (step_mm, step_mm), (step_mm / 2, -step_mm * (width - 1) / 2))
