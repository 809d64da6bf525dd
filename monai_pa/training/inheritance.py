"""The config entries that a run inherits from its bundle, from a pretrained bundle, or from a checkpoint."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_pa.bundle import Bundle, ConfigRun, UnsafeConfigError, configs, derive_configs, open_bundle, validate_config
from monai_pa.errors import InputError
from monai_pa.paths import quote_path
from monai_pa.training.transfer import Weights

log = logging.getLogger(__name__)


def check_config_edits(bundle: Bundle, *, paper: bool) -> None:
    """Warn or raise if edits of the bundle's ``train.json`` would have no effect."""
    if bundle.migrated_configs:
        log.warning(
            f"{bundle.get_config_path('train')}: has an earlier format, so edits to it are ignored. For an editable "
            f"config, unzip the result of: monai-pa export {quote_path(bundle.root)} -o new.zip"
        )
    elif paper:
        config, paper_config = bundle.load_config("train"), bundle.load_config("train", paper=True)
        edited_ids = configs.find_edited_ids(config, configs.load_packaged_config(bundle.name, "train"))
        if replaced_ids := [name.replace("::", "#") for name in edited_ids if paper_config[name] != config[name]]:
            raise InputError(
                f"{bundle.get_config_path('train')}: has its own {', '.join(replaced_ids)}, which --paper would "
                "replace. "
                f"Omit --paper, or train the built-in {bundle.name}."
            )


def find_edited_postprocessing(*bundles: Bundle | None) -> dict[str, Any]:
    """Return the postprocessing entries of the first of ``bundles`` whose ``inference.json`` has edited them."""
    for bundle in filter(None, bundles):
        config, packaged_config = (
            bundle.load_config("inference"),
            configs.load_packaged_config(bundle.name, "inference"),
        )
        if config.get("postprocessing") != packaged_config["postprocessing"]:
            try:
                return bundle.load_safe_entries("inference", ("postprocessing",))
            except InputError:  # Untrusted code must not be copied into a bundle that the user trusts.
                log.warning(
                    f"{bundle.get_config_path('inference')}: its postprocessing contains code other than MONAI's "
                    "transforms, so the new bundle has the usual one. Copy the entry manually if you trust it."
                )
    return {}


def open_pretrained_bundle(source: Path | None, template: Bundle) -> Bundle | None:
    """Open the bundle that ``--from`` specifies, if any, and check that it is compatible with ``template``."""
    if source is None:
        if template.seen_images and not template.is_trained_on_public_images:
            log.info(f"Training starts from random weights. To fine-tune {template.root}, also pass it as --from.")
        return None
    pretrained = open_bundle(source)
    common_modalities = set(pretrained.model.modalities) & set(template.model.modalities)
    if pretrained.architecture != template.architecture or not common_modalities:
        raise InputError(
            f"{source}: is a {pretrained.name}, whose weights are of no use to a {template.name}. "
            f"Start from {template.name}, or train a {pretrained.name}."
        )
    return pretrained


def inherit_network(config: ConfigRun, pretrained: Bundle) -> Weights:
    """Copy the network and preprocessing of ``pretrained`` to unedited entries of ``config``. Return its weights."""
    name, model = pretrained.name, pretrained.model
    entries, defaults = pretrained.load_config("train"), configs.load_packaged_config(name, "train")
    ids = tuple(
        key for key in configs.INHERITED_IDS if entries.get(key) != defaults[key] and key not in config.edited_ids
    )
    if "train::deterministic_transforms" in ids and model.modalities != tuple(config.entries["model"]["modalities"]):
        raise InputError(f"{pretrained.root}: has custom preprocessing for other modalities. Train a {name}.")
    actual, expected = pretrained.load_config("inference"), derive_configs(name, model, defaults | entries)["inference"]
    for key in ("network_def", "preprocessing", "inferer"):
        if not configs.is_config_subset(actual.get(key), expected[key]):
            log.warning(
                f"{pretrained.get_config_path('inference')}: its {key} differs from that of train.json, which "
                "fine-tuning uses. To keep the change, make it in train.json."
            )
    original_sizes = {key: config.entries[key] for key in configs.SIZE_IDS}
    weights = pretrained.load_weights()
    config.update((pretrained.load_safe_entries("train", ids) if ids else {}) | configs.get_size_entries(model))
    try:
        config.build("network_def").load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(
            f"{pretrained.root}: its weights do not fit the network_def of this run. Omit --from, or omit the "
            "paper's preset or your custom network."
        ) from error
    config.update(original_sizes)
    return weights


def restore_entries(config: ConfigRun, run_info: Mapping[str, Any], pretrained_sha256: str | None, path: Path) -> None:
    """Restore the config entries of the checkpoint at ``path``, and reject any edit that conflicts with them."""
    entries, edited_ids = config.entries, config.edited_ids
    if pretrained_sha256 not in (None, run_info["started_from"]):
        raise InputError(f"{path}: the interrupted run did not have these weights as --from. Omit it to resume.")
    for name, value in run_info["parts"].items():
        if name in entries and config.resolve_expressions(name, entries[name]) == value:
            continue
        if name in edited_ids:
            setting = f"this {name}" if isinstance(entries[name], dict | list) else f"--{name} {entries[name]}"
            raise InputError(f"{path}: the interrupted run did not have {setting}. Omit it to resume.")
        try:
            validate_config(value)
        except UnsafeConfigError:
            raise InputError(f"{path}: the run's {name} contains code. Resume it with the same config.") from None
    config.update({**run_info["parts"], "fine_tuning": bool(run_info["started_from"])})
