"""Sets whose classes are not the protocol's."""

import numpy as np
import pandas as pd
from PIL import Image

import monai_pa
from monai_pa.labels import ANATOMY, CLASS_COLOURS, FAT, LabelMap

NAMES = {0: "other", 1: "nerve", 2: "vessel"}


def write_dataset(directory, nerve=1, vessel=2):
    label = np.zeros((64, 64), np.uint8)
    label[10:20, 20:40], label[30:45, 20:40] = nerve, vessel
    for index in range(3):
        Image.fromarray(label).save(directory / f"s{index}_label.png")
        Image.fromarray(np.random.default_rng(index).integers(0, 200, label.shape, np.uint8)).save(
            directory / f"s{index}_us.png"
        )


def test_a_vessel_has_bloods_colour_and_added_classes_differ():
    other, nerve, vessel = LabelMap(NAMES).colours
    assert (other, vessel) == (CLASS_COLOURS["background"], CLASS_COLOURS["blood"]) and nerve not in (other, vessel)
    assert len({*LabelMap({**ANATOMY.names, 11: "nerve", 12: "tendon"}).colours}) == 11


def test_values_that_make_no_sense_as_blood_and_skin_get_one_hint(tmp_path, caplog):
    write_dataset(tmp_path)
    monai_pa.make_datalist(tmp_path, tmp_path / "list.json")
    assert caplog.text.count("is upside down") == 1 and "--labels 0=background" in caplog.text


def test_strokes_of_one_class_make_a_list(tmp_path):
    write_dataset(tmp_path, FAT, FAT)
    assert monai_pa.make_datalist(tmp_path, tmp_path / "list.json").exists()


def test_vessels_of_another_name_are_counted(tmp_path):
    write_dataset(tmp_path)
    data = monai_pa.make_datalist(tmp_path, tmp_path / "list.json", labels=NAMES, subject_pattern="(.*)")
    for path in tmp_path.glob("*_label.png"):
        path.with_name(path.name.replace("label", "seg")).write_bytes(path.read_bytes())
    monai_pa.evaluate(data, tmp_path / "scores", predictions=tmp_path)
    assert list(pd.read_csv(tmp_path / "scores/detections.csv")["outcome"]) == ["found"]
