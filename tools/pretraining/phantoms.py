"""Digital phantoms: a simulated anatomy, optionally with the fat and vessels of a real image, and its partial label."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np
from numpy.random import Generator
from scipy import ndimage

from monai_pa.reconstruction import Grid
from monai_pa.simulation import (
    FASCIA_THICKNESS_MM,
    MIN_VESSEL_SIZE_PX,
    Anatomy,
    Ellipse,
    Scanner,
    Vessel,
    sample_anatomy,
    sample_key,
    sample_log_uniform,
    sample_site,
    sample_subject,
)
from tools.pretraining import partial_labels as bits
from tools.pretraining.warping import WarpedImage

# "handheld" has the layer geometry of a real MSOT probe, and "membrane" that of any simulated probe with a membrane.
type Coupling = Literal["handheld", "membrane", "bath", "contact"]

# Thresholds on a vessel's PA contrast. Between them, the label permits both blood and tissue.
MIN_VISIBLE_CONTRAST, MAX_INVISIBLE_CONTRAST = 3.2, 1.8
MIN_US_VISIBLE_AREA_PX = 100  # a lumen 1.8 mm in diameter


@dataclass(frozen=True)
class MaskOutline(Ellipse):
    """A cross-section of any shape, from a mask on the scanner's grid. The inherited fields give its bounding box."""

    mask: np.ndarray = field(compare=False)

    @classmethod
    def from_mask(cls, mask: np.ndarray, grid: Grid) -> MaskOutline:
        (top, bottom), (left, right) = grid.depth_mm[mask.any(axis=1)][[0, -1]], grid.x_mm[mask.any(axis=0)][[0, -1]]
        radii_mm = (bottom - top + grid.spacing_mm[0]) / 2, (right - left + grid.spacing_mm[1]) / 2
        return cls((top + bottom) / 2, (left + right) / 2, radii_mm, 0.0, mask)

    def compute_radius_map(self, grid: Grid) -> tuple[tuple[slice, slice], np.ndarray]:
        oversampling = grid.shape[0] // len(self.mask)
        roi, _ = super().compute_radius_map(grid)
        mask = self.mask.repeat(oversampling, axis=0).repeat(oversampling, axis=1)[roi]
        return roi, 1.5 - ndimage.gaussian_filter(mask.astype(np.float32), oversampling / 2)


@dataclass(frozen=True, eq=False)
class Phantom:
    anatomy: Anatomy
    us_db: np.ndarray | None = None  # of the real image
    label: np.ndarray | None = None  # without the simulated vessels
    real_vessel_count: int = 0  # the vessels of the real image come first in anatomy.vessels


def sample_phantom(rng: Generator, scanner: Scanner, coupling: Coupling, *, has_main_vessels: bool) -> Phantom:
    subject = replace(
        sample_subject(rng),
        melanosome_fraction=sample_log_uniform(rng, 0.005, 0.45),
        epidermis_mm=rng.uniform(0.15, 0.3),
        dermis_blood_fraction=sample_log_uniform(rng, 0.001, 0.015),
    )
    site = sample_site(rng, 0.25 if coupling == "membrane" else 0.0, is_water_bath=coupling == "bath")
    site = replace(site, small_vessel_count=(0, 5))
    if coupling == "bath" or rng.random() < 0.6:  # wrist anatomy
        site = replace(
            site,
            fat_scale=0.4,
            artery_radius_mm=(0.7, 1.6),
            artery_depth_mm=(-1.0, 3.0),
            companion_vein_scale=(0.3, 0.9),
            companion_vein_count=sample_key(rng, {0: 0.2, 1: 0.2, 2: 0.6}),
        )
    if coupling == "bath":
        site = replace(site, sag_mm=(0.0, 22.0), surface_roughness_mm=sample_log_uniform(rng, 0.05, 0.6))
    elif coupling == "handheld":
        subject = replace(subject, skin_line_mm=0.4)
        site = replace(site, sag_mm=(-0.8, 1.5), surface_roughness_mm=sample_log_uniform(rng, 0.02, 0.3))
    elif coupling == "contact":
        site = replace(site, sag_mm=(0.0, 0.0), surface_roughness_mm=0.0)
        scanner = replace(scanner, membrane_depth_mm=(0.3, 0.3))
    anatomy = sample_anatomy(rng, subject, site, scanner)
    if coupling == "handheld":  # the real probe's layers are parallel to the skin
        anatomy = replace(anatomy, membrane_mm=anatomy.skin_mm - 0.95, gel_mm=anatomy.skin_mm - 0.45)
    elif coupling == "contact":
        skin_mm = np.full_like(anatomy.skin_mm, rng.uniform(0.2, 1.6) if rng.random() < 0.3 else 0.0)
        anatomy = replace(anatomy, membrane_mm=skin_mm, gel_mm=skin_mm, skin_mm=skin_mm)
    vessels = anatomy.vessels if has_main_vessels else anatomy.vessels[1 + site.companion_vein_count :]
    return Phantom(replace(anatomy, vessels=vessels, hairs=anatomy.hairs + _sample_hair_roots(rng, anatomy)))


def _sample_hair_roots(rng: Generator, anatomy: Anatomy) -> tuple[Ellipse, ...]:
    """Sample thin absorbers that slant into the dermis in one direction. The highest count models stubble."""
    mean_angle = rng.choice((-1, 1)) * rng.uniform(0.3, 1.0)
    count = rng.poisson(sample_key(rng, {0: 0.55, 3: 0.35, 14: 0.1}))
    roots = []
    for x_mm in rng.uniform(-1, 1, count) * anatomy.grid.x_mm.max():
        length_mm, angle = rng.uniform(0.15, 1.1), mean_angle + rng.normal(0, 0.15)
        skin_mm = anatomy.interpolate_depth_mm(anatomy.skin_mm, x_mm)
        depth_mm = skin_mm + length_mm * abs(np.sin(angle)) + rng.uniform(0.2, 1.1)
        roots.append(Ellipse(depth_mm, x_mm, (rng.uniform(0.04, 0.1), length_mm), angle))
    return tuple(roots)


def compute_skin_depth_mm(anatomy: Anatomy, scanner: Scanner) -> np.ndarray:
    """Return the depth below the centre of the skin line, as a (depth, x) map on the scanner's grid."""
    grid = scanner.make_grid()
    centre_mm = np.interp(grid.x_mm, anatomy.grid.x_mm, anatomy.skin_mm) + anatomy.subject.skin_line_mm / 2 - 0.05
    return (grid.depth_mm[:, None] - centre_mm).astype(np.float32)


def render_vessel_masks(anatomy: Anatomy, scanner: Scanner) -> np.ndarray:
    """Return (vessel, depth, x) masks on the scanner's grid, enlarged by 0.04 mm as in ``simulate_labels``."""
    masks = np.zeros((len(anatomy.vessels), *scanner.shape), bool)
    for mask, vessel in zip(masks, anatomy.vessels, strict=True):
        roi, radius = vessel.outline.compute_radius_map(scanner.make_grid())
        mask[roi] = radius <= 1 + 0.04 / min(vessel.outline.radii_mm)
    return masks


def insert_real_image(rng: Generator, phantom: Phantom, image: WarpedImage, scanner: Scanner) -> Phantom:
    """Adopt the US, label, fat thickness and vessels of ``image``, and remove simulated vessels near its vessels."""
    anatomy, grid = phantom.anatomy, scanner.make_grid()
    components, count = ndimage.label(bits.is_blood(image.label))
    real_vessels = []
    for index, is_artery in enumerate(rng.random(count) < 0.6, 1):
        so2 = rng.uniform(0.94, 1) if is_artery else rng.uniform(0.45, 0.85)
        real_vessels.append(Vessel(MaskOutline.from_mask(components == index, grid), so2, is_artery))
    is_occupied, masks = ndimage.maximum_filter(components > 0, 9), render_vessel_masks(anatomy, scanner)
    simulated_vessels = [
        vessel for vessel, mask in zip(anatomy.vessels, masks, strict=True) if not is_occupied[mask].any()
    ]
    fascia_bottom_mm = anatomy.skin_mm + 0.15 + np.interp(anatomy.grid.x_mm, grid.x_mm, image.muscle_top_mm)
    anatomy = replace(
        anatomy,
        subject=replace(anatomy.subject, dermis_mm=min(anatomy.subject.dermis_mm, image.muscle_top_mm.min())),
        muscle_mm=fascia_bottom_mm - rng.uniform(0, FASCIA_THICKNESS_MM),
        vessels=(*real_vessels, *simulated_vessels),
    )
    return Phantom(anatomy, image.us_db, image.label, len(real_vessels))


def render_us_with_lumens(rng: Generator, phantom: Phantom, scanner: Scanner) -> np.ndarray:
    """Return ``phantom.us_db`` with the simulated vessels darkened."""
    assert phantom.us_db is not None
    us_db, first_simulated = phantom.us_db, phantom.real_vessel_count
    floor_db = np.quantile(us_db[len(us_db) // 3 :], 0.05)
    masks = render_vessel_masks(phantom.anatomy, scanner)
    for vessel, mask in zip(phantom.anatomy.vessels[first_simulated:], masks[first_simulated:], strict=True):
        coverage = ndimage.gaussian_filter(mask.astype(np.float32), (0.7, 1.2))
        # Partial volume effect: the slice is thick, so adjacent tissue reduces the contrast of a narrow lumen.
        contrast = min(0.1 + 0.65 * min(vessel.outline.radii_mm), 0.95) * rng.uniform(0.4, 1)
        us_db = us_db - coverage * contrast * (ndimage.uniform_filter(us_db, 3) - floor_db).clip(0)
    return us_db


def label_vessels(phantom: Phantom, masks: np.ndarray, contrasts: list[float], *, has_real_pa: bool) -> np.ndarray:
    """Return ``phantom.label`` with its vessels labelled according to their PA ``contrasts``.

    A real vessel is always blood, whereas a simulated vessel must be visible in PA. If ``has_real_pa``, the labels of
    real vessels already describe the PA image and remain unchanged.
    """
    assert phantom.label is not None
    label = phantom.label.copy()
    for index, (mask, contrast) in enumerate(zip(masks, contrasts, strict=True)):
        if index < phantom.real_vessel_count:
            if not has_real_pa:
                flag = bits.INVISIBLE_IN_PA if contrast < MIN_VISIBLE_CONTRAST else 0
                label[mask & bits.is_blood(label)] = bits.BLOOD | flag
            continue
        lumen = mask & bits.is_below_skin(label)
        has_min_size = min(lumen.any(axis=0).sum(), lumen.any(axis=1).sum()) >= MIN_VESSEL_SIZE_PX
        is_visible_in_us = lumen.sum() > MIN_US_VISIBLE_AREA_PX
        if has_min_size and contrast > MIN_VISIBLE_CONTRAST:
            label[lumen] = bits.BLOOD if is_visible_in_us else bits.BLOOD | bits.INVISIBLE_IN_US
        elif contrast > MAX_INVISIBLE_CONTRAST or is_visible_in_us:
            label[lumen] |= bits.BLOOD
    return label
