"""Preprocessed, labelled images in a memory-mapped file, so that a data set may be larger than memory."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from monai_pa.labels import IGNORE_INDEX
from monai_pa.paths import open_scratch_file

type Batch = dict[str, torch.Tensor]

MAX_GPU_MEMORY_FRACTION = 0.25  # A store is copied to the GPU if it needs less than this fraction of the free memory.


class ImageStore(Dataset):
    """Images of any sizes, as one table with a row for each pixel. The file is anonymous, so it never outlives a run.

    Attributes:
        pixels: float16 intensities, (pixel, channel).
        labels: uint8 class indices, (pixel,).
        shapes: the (depth, x) shape of each image, (image, 2).
        class_areas: number of labelled pixels, (image, class).
        offsets: the first row of each image, (image,).
    """

    def __init__(self, frames: Iterable[Mapping[Any, Any]]) -> None:
        shapes, class_areas = [], []
        with open_scratch_file() as pixel_file, open_scratch_file() as label_file:
            for frame in frames:
                channel_count, *shape = frame["image"].shape
                pixel_file.write(frame["image"].half().permute(1, 2, 0).contiguous().numpy().data)
                label_file.write(frame["label"].contiguous().numpy().data)
                shapes.append(shape)
                class_areas.append(count_class_pixels(frame["label"]))
            pixel_file.flush()
            label_file.flush()
            self.pixels = torch.from_numpy(np.memmap(pixel_file, np.float16, "r+")).view(-1, channel_count)
            self.labels = torch.from_numpy(np.memmap(label_file, np.uint8, "r+"))
        self.shapes, self.class_areas = np.array(shapes), np.array(class_areas)
        self.offsets = np.cumsum(self.shapes.prod(axis=1)) - self.shapes.prod(axis=1)

    def __len__(self) -> int:
        return len(self.shapes)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        rows, shape = self._get_rows(index), self.shapes[index].tolist()
        return {"image": self.pixels[rows].T.reshape(-1, *shape).float(), "label": self.labels[rows].view(1, *shape)}

    def get_label(self, index: int | np.integer) -> np.ndarray:
        """Return a writable (depth, x) view of an image's class indices."""
        return self.labels[self._get_rows(index)].view(*self.shapes[index]).numpy()

    def select_images(self, indices: np.ndarray) -> ImageStore:
        """Return a store of the images at ``indices``, backed by the same file."""
        view = copy.copy(self)
        view.shapes, view.offsets = self.shapes[indices], self.offsets[indices]
        view.class_areas = self.class_areas[indices]
        return view

    def remap_labels(self, lookup_table: np.ndarray) -> None:
        for index in range(len(self)):
            self.get_label(index)[:] = lookup_table.take(self.get_label(index))
        self.class_areas = self.class_areas @ (lookup_table[:IGNORE_INDEX, None] == np.arange(IGNORE_INDEX))

    def _get_rows(self, index: int | np.integer) -> slice:
        return slice(self.offsets[index], self.offsets[index] + self.shapes[index].prod())


class BatchReader:
    """Reads batches from a store by row index, so that cropping and warping together need a single copy."""

    def __init__(self, store: ImageStore, device: torch.device) -> None:
        self.pixels, self.labels, self.device = store.pixels, store.labels, device
        if device.type == "cuda" and self.pixels.nbytes < MAX_GPU_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]:
            self.pixels, self.labels = self.pixels.to(device), self.labels.to(device)

    def read_rows(self, rows: torch.Tensor) -> Batch:
        """Return the channels-last batch for (batch, depth, x) row indices."""
        flat_rows = rows.flatten().to(self.pixels.device)
        image = self.pixels.index_select(0, flat_rows).to(self.device).float().view(*rows.shape, -1)
        label = self.labels.index_select(0, flat_rows).to(self.device).view(rows.shape)
        return {"image": image.permute(0, 3, 1, 2), "label": label[:, None]}


def count_class_pixels(label: np.ndarray | torch.Tensor) -> np.ndarray:
    return np.bincount(label.ravel(), minlength=IGNORE_INDEX + 1)[:IGNORE_INDEX]
