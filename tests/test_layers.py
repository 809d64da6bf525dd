"""Decoding under the protocol's layer order."""

import itertools
import re

import numpy as np
import pytest

import monai_pa
from monai_pa.bundle import open_bundle
from monai_pa.labels import IGNORE_INDEX, PROTOCOL
from monai_pa.transforms import has_layer_order
from monai_pa.transforms.layer_order import enforce_layer_order

CLASSES = PROTOCOL.classes
CLASS_INITIALS = [name[0] for name in CLASSES]


def make_column(letters):
    """Return (depth, 1) class indices from the initials of class names. A dot is an unlabelled pixel."""
    return np.array([[IGNORE_INDEX if letter == "." else CLASS_INITIALS.index(letter)] for letter in letters], np.uint8)


def test_decoding_matches_exhaustive_search():
    pattern = re.compile("w*m*(g*s*[tb]*|a*)")
    valid_columns = np.array(
        [
            make_column(letters)[:, 0]
            for letters in itertools.product(CLASS_INITIALS, repeat=5)
            if pattern.fullmatch("".join(letters))
        ]
    )
    scores = np.random.default_rng(0).random((7, 5, 300), np.float32)
    expected = valid_columns[scores[valid_columns, np.arange(5)].sum(axis=1).argmax(axis=0)].T
    np.testing.assert_array_equal(
        enforce_layer_order(scores.argmax(axis=0).astype(np.uint8), np.exp(scores), CLASSES), expected
    )


@pytest.mark.parametrize(
    ("letters", "expected"),
    [("wwmgstbtt", True), ("wwsstt", True), ("w.s.b.", True), ("..b..", False), ("wsttsww", False), ("wmgstaa", False)],
)
def test_has_layer_order_detects_violations(letters, expected):
    assert has_layer_order([make_column(letters)], PROTOCOL) == expected


def test_only_default_unets_with_protocol_classes_are_layered(model, cohort, edited_list, tmp_path):
    assert open_bundle(model).model.layered
    custom_class_list = edited_list(lambda content: content.update(labels=dict(enumerate("abcdefgh", 1))))
    for name, data_list in (("mlp_pa", cohort), ("unet_pa", custom_class_list)):
        assert not open_bundle(monai_pa.train(name, data_list, tmp_path / name, steps=1)).model.layered


def test_custom_class_is_exempt_from_layer_order():
    classes, argmax = (*CLASSES, "needle"), np.uint8([[5], [7], [1], [2], [7], [5], [2], [2]])
    probabilities = 0.01 + (argmax == np.arange(8)[:, None, None]) + 0.1 * (np.arange(8) == 2)[:, None, None]
    assert enforce_layer_order(argmax, probabilities.astype("f4"), classes)[:, 0].tolist() == [5, 7, 1, 2, 7, 2, 2, 2]
