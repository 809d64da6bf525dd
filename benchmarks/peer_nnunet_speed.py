"""Print nnU-Net's median seconds from an array in memory to a mask, without mirroring. Runs in nnU-Net's venv.

python peer_nnunet_speed.py TRAINED_MODEL_DIRECTORY CASE.npz
"""

import statistics
import sys
import timeit
from functools import partial

import numpy as np
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from peer_nnunet import SPACING

if __name__ == "__main__":
    predictor = nnUNetPredictor(use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(sys.argv[1], ("all",))
    image = np.load(sys.argv[2])["image"][:, None]
    predict_mask = partial(predictor.predict_single_npy_array, image, {"spacing": SPACING})
    print(statistics.median(timeit.repeat(predict_mask, number=1, repeat=15)))
