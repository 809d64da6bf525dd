"""``segment`` on a raw iThera study, without a prior ``convert``."""

from dataclasses import replace

import numpy as np
import SimpleITK as sitk

from monai_pa import labels, load_scan, segment
from monai_pa.simulation.study import AcquisitionSettings, simulate_study


def test_segmenting_a_raw_study_gives_per_frame_masks_that_overlap_the_label(tmp_path):
    scanner = replace(AcquisitionSettings().scanner, wavelengths_nm=tuple(range(700, 951, 25)))
    study = simulate_study(tmp_path / "Study", scans=1, session=AcquisitionSettings(sweeps=2, scanner=scanner))
    masks = segment(study, tmp_path / "out", all_frames=True, paper=True)
    assert load_scan(tmp_path / "out").pa.shape == (2, 11, 128, 256)
    mask = sitk.ReadImage(masks["Scan_1"])
    label = sitk.Resample(
        sitk.ReadImage(study / "labels/Scan_1_label.nii.gz"), mask, interpolator=sitk.sitkNearestNeighbor
    )
    frames, ground_truth = sitk.GetArrayFromImage(mask), sitk.GetArrayFromImage(label)[0]
    assert len(frames) == 2
    for frame in frames:
        for value in (labels.WATER, labels.MEMBRANE, labels.SKIN, labels.TISSUE):
            assert 2 * np.sum((frame == value) & (ground_truth == value)) > 0.5 * np.sum(
                [frame == value, ground_truth == value]
            )
