"""The preprocessing of ``convert`` as MONAI transforms, for tensors of shape (sweep, [wavelength,] depth, x).

They call the same functions of ``monai_pa.reconstruction`` as ``convert``. docs/converting.md has an example.
"""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import MapTransform

from monai_pa import reconstruction
from monai_pa.errors import InputError
from monai_pa.reconstruction import SECTION_COUNT, Field, Grid
from monai_pa.scan import PAPER_SHAPE

_CORRECTED_KEY = "pulse_energy_corrected"  # in MetaTensor.meta; prevents a second correction
_UNIT_FIELD = ((0.0, 1.0), (0.0, 1.0))


class CorrectPulseEnergyd(MapTransform):
    """Divide each image by its (sweep, [wavelength]) pulse energy, once. A zero or NaN energy raises InputError."""

    def __init__(self, keys: KeysCollection = "pa", energy_key: str = "energy") -> None:
        super().__init__(keys)
        self.energy_key = energy_key

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        weights = reconstruction.compute_energy_weights(_to_numpy(data[self.energy_key]))
        for key in self.key_iterator(data):
            if getattr(data[key], "meta", {}).get(_CORRECTED_KEY):
                continue
            images = _to_numpy(data[key])
            if weights.shape != images.shape[: weights.ndim]:
                raise InputError(
                    f"the energies are {weights.shape}, but {key!r} is {images.shape}. Give one per pulse."
                )
            if not weights.all():
                index = np.argwhere(weights == 0)[0].tolist()
                raise InputError(f"the energy at {index} is zero or missing. Remove that sweep.")
            result[key] = _to_meta_tensor(np.multiply(images.T, weights.T, dtype=np.float32).T, data[key])
            result[key].meta[_CORRECTED_KEY] = True
        return result


class CropToCommonFieldd(MapTransform):
    """Register the US to the PA in depth, using the middle sweep, and crop both to their common field of view.

    A field is the side of a square centred on the origin, or ((top, bottom), (left, right)). ``align_modalities``
    describes the options. Adds the keys ``field_mm``, ``us_offset_mm``, ``us_offset`` and, if used, ``window_top_mm``.
    """

    def __init__(
        self,
        pa_field_mm: float | Field,
        us_field_mm: float | Field | None = None,
        *,
        us_offset_mm: float | None = None,
        paper: bool = False,
        window_top_mm: float | None = None,
        pa_key: str = "pa",
        us_key: str = "us",
    ) -> None:
        super().__init__((pa_key, us_key), allow_missing_keys=True)
        self.keys_by_modality = {"pa": pa_key, "us": us_key}
        self.fields_mm = {"pa": _to_field(pa_field_mm), "us": _to_field(us_field_mm or pa_field_mm)}
        self.options: dict[str, Any] = {"us_offset_mm": us_offset_mm, "paper": paper, "window_top_mm": window_top_mm}

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        arrays = {modality: _to_numpy(data[key]) for modality, key in self.keys_by_modality.items() if key in data}
        grids = {
            modality: Grid.from_shape(self.fields_mm[modality], arrays[modality].shape[-2:]) for modality in arrays
        }

        def get_middle_sweep(modality: str) -> np.ndarray:
            sweeps = arrays[modality]
            return sweeps[len(sweeps) // 2].reshape(-1, *sweeps.shape[-2:])

        alignment = reconstruction.align_modalities(grids, get_middle_sweep, **self.options)
        result = {**data, "field_mm": alignment.field_mm}
        for modality, grid in alignment.grids.items():
            key = self.keys_by_modality[modality]
            cropped, _ = reconstruction.crop_images(arrays[modality], grid, alignment.field_mm)
            result[key] = _to_meta_tensor(cropped, data[key])
        if alignment.window_top_mm is not None:
            result["window_top_mm"] = alignment.window_top_mm
        return result | {"us_offset_mm": alignment.us_offset_mm, "us_offset": alignment.us_offset_source}


class AverageSectionsd(MapTransform):
    """Average the sweeps in ``sections`` equal sections, which become the first axis."""

    def __init__(self, keys: KeysCollection, sections: int = SECTION_COUNT, allow_missing_keys: bool = False) -> None:
        if sections < 1:
            raise ValueError(f"sections must be at least 1, not {sections}")
        super().__init__(keys, allow_missing_keys)
        self.section_count = sections

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.key_iterator(data):
            sweeps = _to_numpy(data[key])
            sections = reconstruction.split_into_sections(len(sweeps), self.section_count)
            means = np.stack([sweeps[section].mean(axis=0, dtype=np.float32) for section in sections])
            result[key] = _to_meta_tensor(means, data[key])
        return result


class ResizeAntiAliasedd(MapTransform):
    """Resize the last two axes to the (depth, x) ``shape``, like scikit-image's anti-aliased ``resize``."""

    def __init__(
        self, keys: KeysCollection, shape: tuple[int, int] = PAPER_SHAPE, allow_missing_keys: bool = False
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.target = Grid.from_shape(_UNIT_FIELD, shape)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.key_iterator(data):
            images = _to_numpy(data[key])
            resized = reconstruction.resample_images(
                images, Grid.from_shape(_UNIT_FIELD, images.shape[-2:]), self.target
            )
            result[key] = _to_meta_tensor(resized, data[key])
        return result


class SelectSharpestd(MapTransform):
    """Keep the section with the sharpest US, or the sharpest PA if there is no US. Adds its index as ``section``."""

    def __init__(self, keys: KeysCollection = ("pa", "us"), pa_key: str = "pa", us_key: str = "us") -> None:
        super().__init__(keys, allow_missing_keys=True)
        self.pa_key, self.us_key = pa_key, us_key

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        index = reconstruction.find_sharpest_section(
            _to_numpy(data[self.us_key if self.us_key in data else self.pa_key])
        )
        return {**data, **{key: data[key][index] for key in self.key_iterator(data)}, "section": index}


def _to_field(field_mm: float | Field) -> Field:
    return ((-field_mm / 2, field_mm / 2),) * 2 if isinstance(field_mm, int | float) else field_mm


def _to_numpy(images: Any) -> np.ndarray:
    """Convert without copying. MONAI's ``convert_to_numpy`` would copy a cropped view."""
    return images.numpy(force=True) if isinstance(images, torch.Tensor) else np.asarray(images)


def _to_meta_tensor(array: np.ndarray, source: Any) -> MetaTensor:
    """Give ``array`` the device and metadata of ``source``, except for the affine, which is no longer valid."""
    meta = {key: value for key, value in getattr(source, "meta", {}).items() if key != "affine"}
    is_shareable = array.flags.writeable and min(array.strides, default=0) >= 0
    tensor = torch.from_numpy(array if is_shareable else array.copy())
    return MetaTensor(tensor.to(getattr(source, "device", "cpu")), meta=meta)
