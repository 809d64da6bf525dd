"""The labelling window and the napari plugin."""

from monai_pa.viewer.launch import label

__all__ = ["label"]
