"""Networks from (batch, channel, depth, x) images of any size to class logits, and an inferer for other networks."""

from monai_pa.networks.architectures import PaperMLP, SpectralMLP, SpectralUNet, fuse_for_inference
from monai_pa.networks.inferer import PaddingInferer

__all__ = ["PaddingInferer", "PaperMLP", "SpectralMLP", "SpectralUNet", "fuse_for_inference"]
