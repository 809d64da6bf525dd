"""Domain randomisation for the shipped weights: each scan samples its subject and scanner from wide ranges."""

from dataclasses import replace

import numpy as np
from numpy.random import Generator

from monai_pa.reconstruction import SignalKind
from monai_pa.scan import PAPER_PIXEL_MM, Scan
from monai_pa.simulation.anatomy import SITES, Site, Subject, sample_anatomy
from monai_pa.simulation.artifacts import apply_artifacts
from monai_pa.simulation.sampling import keep_or_zero, sample_key, sample_log_uniform
from monai_pa.simulation.settings import Aperture, Optics, Scanner, UltrasoundLook
from monai_pa.simulation.synthesis import add_fat_and_muscle, simulate_scan
from monai_pa.spectra import PAPER_WAVELENGTHS_NM

RANDOM_WAVELENGTH_RANGE_NM = (680.0, 980.0)  # bounds of _sample_wavelengths_nm
WATER_BATH_PROBABILITY = 0.08
ARC_PROBABILITY = 0.15  # the other scanners use an Aperture, which is faster and more varied
CLINICAL_US_PROBABILITY = 0.4  # US with MSOT echo levels; the other images range from those to schematic ones


def simulate_random_scan(
    seed: int,
    index: int,
    *,
    wavelengths_nm: tuple[float, ...] | None = None,
    coupling_loss_probability: float = 0.2,
    site_name: str | None = None,
) -> Scan:
    """Simulate scan ``index`` of the sequence that ``seed`` determines.

    Args:
        wavelengths_nm: random if None.
        coupling_loss_probability: probability that coupling is lost, for each side of the probe.
        site_name: a key of ``SITES``; random if None.

    Returns:
        A single-frame scan with PA, US, and labels that distinguish fat from muscle.
    """
    rng = np.random.default_rng([seed, index])
    is_water_bath = rng.random() < WATER_BATH_PROBABILITY
    scanner = sample_scanner(rng, is_water_bath=is_water_bath)
    scanner = replace(scanner, wavelengths_nm=wavelengths_nm or scanner.wavelengths_nm)
    subject = sample_subject(rng)
    if scanner.aperture and scanner.aperture.low_cut_per_mm < 0.03 and rng.random() < 0.5:  # muscle is bright in PA
        subject = replace(subject, melanosome_fraction=sample_log_uniform(rng, 0.01, 0.08))
        subject = replace(subject, muscle_blood_fraction=rng.uniform(0.04, 0.14))
        scanner = replace(scanner, optics=replace(scanner.optics, fluence_exponent=rng.uniform(0.3, 0.9)))
    site = sample_site(rng, coupling_loss_probability, is_water_bath=is_water_bath, name=site_name)
    anatomy = sample_anatomy(rng, subject, site, scanner)
    scan = apply_artifacts(rng, simulate_scan(rng, f"r{index}", anatomy, scanner))
    assert scan.label is not None
    return replace(scan, label=add_fat_and_muscle(scan.label, anatomy, scanner))


def sample_subject(rng: Generator) -> Subject:
    """Return a subject from wider ranges than those of ``Subject.from_rng``."""
    skin_line_mm = rng.uniform(0.27, 0.58)
    return Subject(
        melanosome_fraction=sample_log_uniform(rng, 0.008, 0.45),
        fat_mm=sample_log_uniform(rng, 0.6, 9),
        muscle_blood_fraction=sample_log_uniform(rng, 0.006, 0.1),
        venous_so2=rng.uniform(0.45, 0.8),
        vessel_scale=rng.uniform(0.8, 1.3),
        epidermis_mm=rng.uniform(0.12, skin_line_mm),
        skin_line_mm=skin_line_mm,
        dermis_mm=rng.uniform(0.9, 1.8),
        dermis_blood_fraction=sample_log_uniform(rng, 0.002, 0.03),
        fat_blood_fraction=sample_log_uniform(rng, 0.001, 0.015),
    )


def sample_site(
    rng: Generator, coupling_loss_probability: float, *, is_water_bath: bool, name: str | None = None
) -> Site:
    """Return a random one of ``SITES``, with widened ranges.

    Args:
        coupling_loss_probability: for each side of the probe.
        is_water_bath: if True, the skin is strongly curved and coupling is never lost.
        name: a key of ``SITES`` to use instead of a random one.
    """
    site = SITES[name or sample_key(rng, {"forearm": 0.5, "calf": 0.3, "neck": 0.2})]
    if is_water_bath:
        site = replace(site, sag_mm=(3.0, 14.0))
    elif rng.random() < 0.3:
        site = replace(site, sag_mm=(-1.5, 9.0))
    return replace(
        site,
        coupling_loss_probability=0.0 if is_water_bath else coupling_loss_probability,
        artery_depth_mm=(-2.0, site.artery_depth_mm[1]),
        companion_vein_count=int(rng.integers(0, site.companion_vein_count + 2).clip(0, 2)),
        small_vessel_count=(0, 11),
        small_vessel_radius_mm=(0.2, rng.uniform(0.7, 1.7)),
        elongation_mm=(1.0, 9.0),
        hypoechoic_patch_count=(0, 22),
        coupled_fraction=(0.45, 0.96),
        surface_roughness_mm=sample_log_uniform(rng, 0.02, 0.35),
        max_pooled_gel_mm=sample_log_uniform(rng, 0.2, 3),
        min_vein_height_scale=rng.uniform(0.5, 0.85),
        vessel_angle_sd=rng.uniform(0.05, 0.3),
        mean_hair_count=rng.choice((0.0, 1.0, 3.0)),
        point_source_count=int(rng.poisson(rng.choice((0, 3, 9)))),
    )


def sample_scanner(rng: Generator, *, is_water_bath: bool) -> Scanner:
    """Return a scanner with a random field of view, wavelengths, reconstruction, optics and US appearance.

    Args:
        is_water_bath: if True, the scanner has neither membrane nor gel.
    """
    height = sample_key(rng, {128: 0.5, 192: 0.22, 256: 0.28})
    is_clinical = not is_water_bath and rng.random() < CLINICAL_US_PROBABILITY
    gel_mm = rng.uniform(0.15, 0.7) if is_clinical else sample_log_uniform(rng, 0.2, 2.8)
    membrane_mm = (0.42, 0.65) if is_clinical else (0.4, 0.9)
    reconstruction: SignalKind = sample_key(rng, {"envelope": 0.35, "signed": 0.3, "nonnegative": 0.35})
    is_wide_band = rng.random() < {"envelope": 0.3, "signed": 0.15, "nonnegative": 0.7}[reconstruction]
    low_cut_range_hz = (0.01e6, 0.1e6) if is_wide_band else (0.2e6, 1.5e6)
    ultrasound = _sample_clinical_ultrasound(rng) if is_clinical else _sample_generic_ultrasound(rng)
    return Scanner(
        shape=(height, int(rng.choice((128, 192, 256)))),
        wavelengths_nm=_sample_wavelengths_nm(rng),
        membrane_depth_mm=(0.6, height * PAPER_PIXEL_MM / 2 - 1.5),
        membrane_mm=(0, 0) if is_water_bath else membrane_mm,
        gel_mm=(0, 0) if is_water_bath or rng.random() < 0.05 else (gel_mm, gel_mm),
        reconstruction=reconstruction,
        detector_low_cut_hz=sample_log_uniform(rng, *low_cut_range_hz),
        band_hz=(0.05e6, rng.uniform(3e6, 8e6)),
        noise=sample_log_uniform(rng, 0.02, 0.35),
        aperture=None if rng.random() < ARC_PROBABILITY else _sample_aperture(rng, is_wide_band=is_wide_band),
        misregistration_mm=rng.choice((0.03, 0.1, 0.22), p=(0.45, 0.35, 0.2)),
        optics=_sample_optics(rng),
        ultrasound=replace(ultrasound, ringing_db=-80.0) if is_water_bath else ultrasound,
        visible_contrast=1.5,
    )


def _sample_wavelengths_nm(rng: Generator) -> tuple[float, ...]:
    if rng.random() < 0.3:
        return PAPER_WAVELENGTHS_NM
    first_nm, last_nm = rng.uniform(680, 730), rng.uniform(920, 980) if rng.random() < 0.7 else rng.uniform(840, 920)
    count = round(sample_log_uniform(rng, 4.6, 28))
    positions = np.arange(count) + keep_or_zero(rng, rng.uniform(-0.45, 0.45, count), 0.6)
    return tuple(np.interp(positions, positions[[0, -1]], (first_nm, last_nm)).round().tolist())


def _sample_aperture(rng: Generator, *, is_wide_band: bool) -> Aperture:
    axial_mm = sample_log_uniform(rng, 0.04, 0.17)
    half_angle = rng.uniform(0.55, 1.3) if rng.random() < 0.7 else np.pi
    if is_wide_band:
        low_cut_per_mm = keep_or_zero(rng, sample_log_uniform(rng, 1e-3, 0.03), 0.5)
    else:
        low_cut_per_mm = sample_log_uniform(rng, 0.05, 0.9)
    blur_mm, phase = (axial_mm, axial_mm * rng.uniform(1, 2.5)), rng.uniform(-np.pi / 2, np.pi / 2)
    phase = 0.0 if is_wide_band else keep_or_zero(rng, phase, 0.25)
    return Aperture(half_angle, low_cut_per_mm, blur_mm, phase, noise=sample_log_uniform(rng, 0.004, 0.16))


def _sample_optics(rng: Generator) -> Optics:
    return Optics(
        fluid_path_cm=rng.uniform(0, 4.5),
        h2o_fraction=sample_log_uniform(rng, 0.01, 0.2) if rng.random() < 0.85 else 0.6,
        beam_sd_mm=(9.0, 30.0),
        membrane_absorption=keep_or_zero(rng, sample_log_uniform(rng, 0.3, 12), 0.9),
        membrane_pigment_fraction=keep_or_zero(rng, sample_log_uniform(rng, 1e-4, 2e-3), 0.2),
        uncoupled_gain=keep_or_zero(rng, rng.uniform(0, 0.2), 0.5),
        gel_absorption=rng.uniform(0, 1),
        fluence_exponent=rng.uniform(0.5, 1.4),
        vessel_shadow_fraction=min(rng.uniform(0, 2), 1),
        log_blood_sd=rng.uniform(0.05, 0.75),
    )


def _sample_clinical_ultrasound(rng: Generator) -> UltrasoundLook:
    """Sample echo levels near those measured in muscle scans from a clinical MSOT scanner."""
    membrane_db = rng.uniform(17, 27)
    skin_db = membrane_db - rng.uniform(-2, 7)
    return replace(
        _sample_generic_ultrasound(rng),
        fluid_db=rng.uniform(-22, -5),
        fluid_centre_drop_db=rng.uniform(6, 24),
        ringing_db=membrane_db - rng.uniform(12, 26),
        ringing_decay_mm=sample_log_uniform(rng, 0.35, 1.3),
        membrane_db=membrane_db,
        gel_db=min(membrane_db - rng.uniform(7, 20), skin_db - 5),
        skin_db=skin_db,
        dermis_db=skin_db - rng.uniform(-1, 11),
        upper_dermis_drop_db=rng.uniform(3, 16),
        edge_fade_db=rng.uniform(4, 24),
        texture_db=rng.uniform(3, 7.5),
        fascia_db=rng.uniform(5, 16),
        fat_db=rng.uniform(-6, 6),
        membrane_core_drop_db=0.0,
    )


def _sample_generic_ultrasound(rng: Generator) -> UltrasoundLook:
    membrane_db, skin_db, axial_mm = rng.uniform(8, 26), rng.uniform(6, 20), sample_log_uniform(rng, 0.05, 0.17)
    air_clutter_db, ringing_period_mm, fluid_db = rng.uniform(-45, -9), rng.uniform(0.33, 0.8), rng.uniform(-42, -7)
    return UltrasoundLook(
        fluid_db=fluid_db,
        fluid_centre_drop_db=keep_or_zero(rng, rng.uniform(0, 18), 0.6),
        ringing_db=membrane_db - rng.uniform(10, 35) if rng.random() < 0.6 else -80.0,
        ringing_decay_mm=sample_log_uniform(rng, 0.3, 1.8),
        ringing_period_mm=(ringing_period_mm, ringing_period_mm),
        membrane_db=membrane_db,
        gel_db=rng.uniform(fluid_db - 6, min(membrane_db, skin_db) - 6),
        skin_db=skin_db,
        dermis_db=skin_db - rng.uniform(1, 16),
        upper_dermis_drop_db=keep_or_zero(rng, rng.uniform(0, 14), 0.3),
        edge_fade_db=keep_or_zero(rng, rng.uniform(0, 16), 0.7),
        fat_db=rng.uniform(-8, 4),
        fascia_db=rng.uniform(-4, 13),
        texture_db=rng.uniform(0.5, 6.5),
        attenuation_db_mm=rng.uniform(0, 0.9),
        lumen_drop_db=rng.uniform(5, 36),
        air_clutter_db=(air_clutter_db, air_clutter_db),
        reverberation_decay_mm=sample_log_uniform(rng, 0.15, 2.0),
        reverberation_db=rng.uniform(-14, 4),
        reverberation_period=rng.uniform(1, 5),
        uncoupled_gain_db=rng.uniform(-45, -12),
        coupling_transition_mm=sample_log_uniform(rng, 0.08, 1.2),
        membrane_core_drop_db=keep_or_zero(rng, rng.uniform(0, 12), 0.15),
        resolution_mm=(axial_mm, axial_mm * rng.uniform(1.3, 3.2)),
        compounding_count=int(rng.integers(1, 4)),
        specular_fraction=keep_or_zero(rng, rng.uniform(0, 1) ** 0.5, 0.6),
        sidelobe_gain=sample_log_uniform(rng, 1e-4, 0.04),
    )
