"""MONAI's BasicUNet with its defaults, Adam and DiceCELoss, on whole images cropped to the smallest in a batch.

It uses monai-pa's normalisation and flips along x, which only improve its scores. The learning rate is constant, so
each checkpoint equals a complete run of that duration.
"""

import time
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from monai.losses import DiceCELoss
from monai.networks.nets import BasicUNet
from monai.transforms import ConcatItemsd

from monai_pa.datalists import Case, DataList
from monai_pa.transforms import LoadScand, NormalizeEchod, NormalizeSpectrad, Preprocessing

BATCH_SIZE = 2  # within these short time budgets, more steps score better than larger batches


def train_basicunet(
    datalist: DataList, modalities: tuple[str, ...], checkpoints_s: Sequence[float]
) -> Iterator[tuple[float, int, dict[str, np.ndarray]]]:
    """Yield, per checkpoint, the elapsed seconds, the step count, and the test cases' (depth, x) class indices."""
    normalizers = [{"pa": NormalizeSpectrad, "us": NormalizeEchod}[modality]() for modality in modalities]
    preprocessing = Preprocessing([LoadScand(modalities), ConcatItemsd(modalities, "image"), *normalizers])

    def preprocess_case(case: Case) -> dict:
        scan, label = datalist.load(case, modalities)
        return next(preprocessing.iterate_frames(scan, case.id, label))

    training_samples = [preprocess_case(case) for case in datalist.training]
    test_images = {case.id: preprocess_case(case)["image"] for case in datalist.test}
    torch.manual_seed(0)
    network = BasicUNet(2, in_channels=len(training_samples[0]["image"]), out_channels=len(datalist.label_map.classes))
    optimizer, loss_function = torch.optim.Adam(network.parameters()), DiceCELoss(to_onehot_y=True, softmax=True)
    elapsed_s, step_count = 0.0, 0
    for checkpoint_s in checkpoints_s:
        network.train()
        while elapsed_s < checkpoint_s:
            start_time = time.perf_counter()
            batch = [training_samples[index] for index in torch.randperm(len(training_samples))[:BATCH_SIZE]]
            depth, width = np.min([sample["image"].shape[1:] for sample in batch], axis=0)
            images = torch.stack([sample["image"][:, :depth, :width] for sample in batch])
            labels = torch.stack([sample["label"][:, :depth, :width] for sample in batch])
            if step_count % 2:
                images, labels = images.flip(-1), labels.flip(-1)
            optimizer.zero_grad()
            loss_function(network(images), labels).backward()
            optimizer.step()
            elapsed_s, step_count = elapsed_s + time.perf_counter() - start_time, step_count + 1
        network.eval()
        with torch.no_grad():
            masks = {case_id: network(image[None])[0].argmax(0).numpy() for case_id, image in test_images.items()}
        yield elapsed_s, step_count, masks
