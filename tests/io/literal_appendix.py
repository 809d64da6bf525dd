"""A literal implementation of the paper's appendix in NumPy and scikit-image, with its axis order and crops."""

import numpy as np
from skimage.transform import resize

SECTION_COUNT = 4


def run_appendix_preprocessing(pa, us):
    """Return the sharpest section's index, PA and US.

    ``pa`` is (sweep, 400, 400, wavelength) and ``us`` is (sweep, 200, 200, wavelength), with x before depth.
    """
    pa, us = pa[:, :, 79:279, :], us[:, :, 35:135, :]
    section_length = len(pa) // SECTION_COUNT
    rescaled = []
    for data in (pa, us):
        averages = np.array(
            [np.mean(data[i * section_length : (i + 1) * section_length, :, :], axis=0) for i in range(SECTION_COUNT)]
        )
        rescaled.append(resize(averages, (SECTION_COUNT, 256, 128, data.shape[-1]), anti_aliasing=True))
    sharpness = []
    for section in rescaled[1]:
        gy, gx = np.gradient(section.mean(axis=-1))
        sharpness.append(np.average(np.sqrt(gx**2 + gy**2)))
    sharpest_index = int(np.argmax(sharpness))
    return sharpest_index, rescaled[0][sharpest_index], rescaled[1][sharpest_index]
