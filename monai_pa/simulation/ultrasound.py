"""A compounded B-mode image: random scatterers and bright interfaces, convolved with a point spread function."""

import numpy as np
from numpy.random import Generator
from scipy.ndimage import gaussian_filter

from monai_pa.simulation.anatomy import FASCIA_THICKNESS_MM, Anatomy
from monai_pa.simulation.sampling import downsample_by_mean, sample_smooth_noise
from monai_pa.simulation.settings import OVERSAMPLING, Scanner, UltrasoundLook

DISPLAY_RANGE_DB = (-35.0, 25.0)


def simulate_ultrasound(
    rng: Generator, anatomy: Anatomy, scanner: Scanner, tissue_db: np.ndarray | None = None
) -> np.ndarray:
    """Simulate the B-mode image of ``anatomy``.

    Args:
        tissue_db: a (depth, x) image on the scanner's grid, which replaces the simulated backscatter below the skin.

    Returns:
        A (depth, x) float32 image on the scanner's grid, in the unit of ``scanner.ultrasound.scale``.
    """
    settings, depth_mm = scanner.ultrasound, scanner.make_grid().depth_mm[:, None]
    power = downsample_by_mean(_sample_backscatter(rng, anatomy, settings, tissue_db), OVERSAMPLING)
    sigma_px = np.array(settings.resolution_mm) / scanner.pixel_mm
    edge_weight = np.linspace(-1, 1, power.shape[1]) ** 4  # the beam is widest at the sides of the field
    power += edge_weight * (gaussian_filter(power, 1.5 * sigma_px) - power)
    echoes = np.sqrt(power) * rng.standard_normal((2 * settings.compounding_count, *power.shape), np.float32)
    intensity = np.mean(gaussian_filter(echoes, (0, *sigma_px)) ** 2, axis=0) * 4 * np.pi * sigma_px.prod()
    is_specular = depth_mm < (anatomy.skin_mm + anatomy.subject.skin_line_mm)[::OVERSAMPLING]
    is_specular &= depth_mm > anatomy.membrane_mm[::OVERSAMPLING] - 2 * settings.ringing_decay_mm
    intensity += settings.specular_fraction * is_specular * (gaussian_filter(power, sigma_px / np.sqrt(2)) - intensity)
    sidelobes = settings.sidelobe_gain * gaussian_filter(intensity, (1.5 * sigma_px[0], 8 * sigma_px[1]))
    image = 10 * np.log10(intensity + sidelobes) + rng.normal(0, 2)
    if settings.scale == "8-bit":
        image = np.rint(np.interp(image, DISPLAY_RANGE_DB, (0, 255)))
    return image.astype(np.float32)


def _to_power(decibels: np.ndarray | float) -> np.ndarray:
    return np.exp(np.asarray(decibels, np.float32) * np.float32(np.log(10) / 10))


def _sample_backscatter(
    rng: Generator, anatomy: Anatomy, settings: UltrasoundLook, tissue_db: np.ndarray | None
) -> np.ndarray:
    grid, render_layer = anatomy.grid, anatomy.render_layer
    membrane_mm, gel_mm, skin_mm = anatomy.membrane_mm, anatomy.gel_mm, anatomy.skin_mm
    dermis_mm, fat_mm = skin_mm + anatomy.subject.skin_line_mm, skin_mm + anatomy.subject.dermis_mm
    x = grid.x_mm / grid.x_mm.max()
    height_mm = np.maximum(membrane_mm - grid.depth_mm[:, None], 0)
    ringing = np.cos(np.pi * height_mm / rng.uniform(*settings.ringing_period_mm)) ** 2
    ringing *= np.exp(-height_mm / settings.ringing_decay_mm)
    fluid = _to_power(settings.fluid_db - settings.fluid_centre_drop_db * np.exp(-((x / 0.5) ** 2)))

    def sample_interface_power(level_db: float) -> np.ndarray:
        variation_db = 2.5 * sample_smooth_noise(rng, x.shape, 2 / grid.spacing_mm[1])
        return _to_power(level_db + rng.normal(0, 1.5) + variation_db - settings.edge_fade_db * x**2)

    membrane = sample_interface_power(settings.membrane_db)
    probe = (fluid + _to_power(settings.ringing_db) * ringing) * render_layer(-np.inf, membrane_mm)
    shell_mm = 0.25 * (gel_mm - membrane_mm)
    drop = (1 - _to_power(-settings.membrane_core_drop_db)) * render_layer(membrane_mm + shell_mm, gel_mm - shell_mm)
    probe += membrane * (render_layer(membrane_mm, gel_mm) - drop)
    body = _to_power(settings.gel_db) * render_layer(gel_mm, skin_mm)
    body += sample_interface_power(settings.skin_db) * render_layer(skin_mm, dermis_mm)
    drop = (1 - _to_power(-settings.upper_dermis_drop_db)) * render_layer(dermis_mm, (dermis_mm + fat_mm) / 2)
    body += sample_interface_power(settings.dermis_db) * (render_layer(dermis_mm, fat_mm) - drop)
    if tissue_db is None:
        tissue = _sample_tissue_backscatter(rng, anatomy, settings)
    else:
        tissue = _to_power(tissue_db).repeat(OVERSAMPLING, 0).repeat(OVERSAMPLING, 1) * render_layer(dermis_mm, np.inf)
    body += tissue * _to_power(-0.4 * settings.edge_fade_db * x**2)

    # Air reflects all sound, which leaves decaying reverberations of the membrane over a constant clutter level.
    air_depth_mm = np.maximum(grid.depth_mm[:, None] - gel_mm, 0)
    phase = np.pi * air_depth_mm / max((gel_mm - membrane_mm).mean(), 0.1) / settings.reverberation_period
    reverberation = membrane * _to_power(settings.reverberation_db) * np.cos(phase) ** 4
    reverberation *= np.exp(-air_depth_mm / settings.reverberation_decay_mm)
    air = (reverberation + _to_power(rng.uniform(*settings.air_clutter_db))) * (air_depth_mm > 0)
    transition_px = settings.coupling_transition_mm / grid.spacing_mm[1]
    coupling = gaussian_filter(anatomy.is_coupled.astype(np.float32), transition_px, mode="nearest")
    return probe + coupling * body + (1 - coupling) * (air + _to_power(settings.uncoupled_gain_db) * body)


def _sample_tissue_backscatter(rng: Generator, anatomy: Anatomy, settings: UltrasoundLook) -> np.ndarray:
    grid, px_per_mm = anatomy.grid, 1 / anatomy.grid.spacing_mm[0]
    fat_mm, fascia_mm = anatomy.skin_mm + anatomy.subject.dermis_mm, anatomy.muscle_mm
    power = _to_power(settings.fat_db) * anatomy.render_layer(fat_mm, anatomy.muscle_mm)
    power += anatomy.render_layer(anatomy.muscle_mm, np.inf)
    while fascia_mm.min() < grid.depth_mm[-1]:
        fascia_db = settings.fascia_db + 4 * sample_smooth_noise(rng, fat_mm.shape, 2 * px_per_mm)
        power += _to_power(fascia_db) * anatomy.render_layer(fascia_mm, fascia_mm + FASCIA_THICKNESS_MM)
        gap_mm = rng.uniform(2, 7) + rng.normal(0, 0.06) * grid.x_mm
        fascia_mm = fascia_mm + np.maximum(gap_mm + 0.7 * sample_smooth_noise(rng, fat_mm.shape, 4 * px_per_mm), 0.3)
    texture_db = settings.texture_db * sample_smooth_noise(rng, grid.shape, (0.25 * px_per_mm, 0.55 * px_per_mm))
    power *= _to_power(texture_db - settings.attenuation_db_mm * np.maximum(grid.depth_mm[:, None] - fat_mm, 0))
    for outline in (*anatomy.hypoechoic_patches, *(vessel.outline for vessel in anatomy.vessels)):
        roi, coverage = anatomy.render_outline(outline)
        # Partial volume effect: the slice is thick, so adjacent tissue reduces the contrast of a narrow lumen.
        drop_db = rng.uniform(0.5, 1.2) * min(3 + 6 * min(outline.radii_mm), 18) * (settings.lumen_drop_db / 18)
        power[roi] *= _to_power(-drop_db * coverage)
    return power
