"""Partial labels: each pixel is a uint16 bitmask of the classes that its annotation permits."""

import numpy as np

from monai_pa.labels import ANATOMY, UNLABELLED

BLOOD, SKIN, OTHER_TISSUE, MEMBRANE, GEL, WATER, ARTEFACT, FAT, MUSCLE = (
    np.uint16(1 << ANATOMY.classes.index(name))
    for name in ("blood", "skin", "tissue", "membrane", "gel", "water", "artefact", "fat", "muscle")
)
TISSUE = OTHER_TISSUE | FAT | MUSCLE
ANY_CLASS = np.uint16((1 << len(ANATOMY.classes)) - 1)
# Flags for a vessel that one modality does not show. A network with only that modality may predict blood or tissue.
INVISIBLE_IN_PA, INVISIBLE_IN_US = (np.uint16(1 << (len(ANATOMY.classes) + bit)) for bit in range(2))


def encode_label(label: np.ndarray) -> np.ndarray:
    """Convert label values to bitmasks. An unlabelled pixel permits every class."""
    lookup_table = np.zeros(max(ANATOMY.names) + 1, np.uint16)
    lookup_table[UNLABELLED] = ANY_CLASS
    for value, name in ANATOMY.names.items():
        lookup_table[value] = sum(1 << ANATOMY.classes.index(member) for member in ANATOMY.get_members(name))
    return lookup_table[label]


def is_blood(label: np.ndarray) -> np.ndarray:
    """Return True where blood is the only permitted class."""
    return (label & ANY_CLASS) == BLOOD


def is_below_skin(label: np.ndarray) -> np.ndarray:
    """Return True where no class other than tissue or blood is permitted."""
    return (label & ANY_CLASS & ~(TISSUE | BLOOD)) == 0
