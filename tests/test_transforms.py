"""Wavelength matching, normalisation and the U-Net's building blocks."""

import copy

import numpy as np
import pytest
import torch
from monai.transforms import Compose

from monai_pa import InputError
from monai_pa.networks import SpectralUNet, fuse_for_inference
from monai_pa.networks.architectures import SpectralBasis
from monai_pa.transforms import MatchWavelengthsd, NormalizeEchod, NormalizeSpectrad


def match_wavelengths(scan_nm, model_nm):
    """Match a spectrum whose values equal its wavelengths, so that the result shows the origin of each value."""
    pa = torch.tensor(scan_nm, dtype=torch.float32)[:, None, None]
    return (
        MatchWavelengthsd(model_nm, len(model_nm))({"image": pa, "wavelengths_nm": scan_nm})["image"].flatten().tolist()
    )


def test_normalisation_preserves_spectrum_shape_and_sign():
    pa = torch.randn(5, 8, 9) * torch.logspace(-2, 2, 9)
    ratio = NormalizeSpectrad()({"image": pa})["image"] / pa
    torch.testing.assert_close(ratio, ratio[:1].expand_as(ratio))
    assert (ratio > 0).all()


@pytest.mark.parametrize("scale", [1e-25, 1e-6, 1e25])
def test_normalisation_is_scale_invariant(scale):
    normalise = Compose([NormalizeSpectrad(), NormalizeEchod()])
    pa, us = torch.randn(5, 8, 9), torch.randn(1, 8, 9)
    pa[:, :3] = 0
    images = torch.cat([pa, us]), torch.cat([pa, us + 7]) * scale
    expected, scaled = (normalise({"image": image, "modalities": ("pa", "us")})["image"] for image in images)
    torch.testing.assert_close(scaled, expected, atol=1e-4, rtol=1e-4)


def test_wavelengths_are_matched_by_value():
    assert match_wavelengths((850.0, 800.0, 1100.0, 700.4), (700.0, 800.0, 850.0)) == pytest.approx([700.4, 800, 850])


def test_missing_wavelengths_are_interpolated_with_warning(caplog):
    assert match_wavelengths((700.0, 740.0, 780.0), (700.0, 710.0, 760.0, 790.0)) == pytest.approx([700, 710, 760, 780])
    assert "710, 760, 790 nm were not measured" in caplog.text


@pytest.mark.parametrize("scan_nm", [(700.0, 800.0), (730.0, 750.0, 800.0), (532.0, 560.0, 580.0)])
def test_uncovered_wavelengths_raise_error_with_both_lists(scan_nm):
    with pytest.raises(InputError, match=rf"\({scan_nm[0]:g}, .* nm\).*\(700, 750, 800 nm\)"):
        match_wavelengths(scan_nm, (700.0, 750.0, 800.0))


def test_spectral_basis_is_invariant_to_sampling():
    def compute_coefficients(wavelengths_nm):
        spectrum = torch.tensor(1 + np.sin((wavelengths_nm - 700) / 60), dtype=torch.float32)
        return SpectralBasis(len(wavelengths_nm), len(wavelengths_nm), list(wavelengths_nm), 5)(
            spectrum[None, :, None, None]
        ).flatten()

    dense_nm, uneven_nm = np.arange(700.0, 951, 5), np.r_[700:760:5, 760:940:20, 940:951:5].astype(float)
    torch.testing.assert_close(compute_coefficients(uneven_nm), compute_coefficients(dense_nm), atol=0.03, rtol=0)


@pytest.mark.parametrize("shape", [(1, 1), (5, 7), (37, 50)])
def test_unet_accepts_any_size_and_fusion_preserves_output(shape):
    network = SpectralUNet(2, 7, 2, [700, 800], widths=[8, 8, 8, 8], basis=2, dropout=0.1)
    network(torch.randn(4, 2, 32, 32) * 3 + 1)  # updates the batch normalisation statistics
    image = torch.randn(1, 2, *shape)
    expected = network.eval()(image)
    assert expected.shape == (1, 7, *shape)
    torch.testing.assert_close(fuse_for_inference(copy.deepcopy(network))(image), expected, atol=1e-5, rtol=1e-4)
