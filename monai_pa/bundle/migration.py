"""Migration from bundle format 1, which ignored its configs and named a network in its metadata, to format 2."""

from collections.abc import Mapping
from typing import Any

from monai_pa.bundle.configs import Config, load_packaged_config

_FORMAT_1_DEFAULTS = {  # for the keys that early releases did not write
    "wavelength_range_nm": None,
    "layered": False,
    "tissue_kinds": False,
    "banded": False,
    "min_vessel_confidence": 0.0,
}


def migrate_format_1(record: Mapping[str, Any]) -> tuple[dict[str, Any], Config]:
    """Convert the metadata's ``monai_pa`` entry to a format 2 ``model`` entry and the equivalent train config."""
    model = _FORMAT_1_DEFAULTS | record["model"] | {"downsampling": 1}
    arguments = dict(model.pop("network"))
    network_name, model["deep_factor"] = arguments.pop("name"), arguments.pop("deep_factor", 1.0)
    if network_name == "paper_unet":
        widths = arguments.pop("widths")
        arguments["features"] = [*widths, widths[0]]
    if network_name == "unet":
        arguments["mixed_precision"] = False  # keeps the masks identical to those of format 1
    network = load_packaged_config(record["bundle"], "train", paper=network_name.startswith("paper"))["network_def"]
    train = load_packaged_config(record["bundle"], "train", paper=record.get("training", {}).get("preset") == "paper")
    return model, train | {"network_def": network | arguments}
