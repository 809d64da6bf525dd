"""Support for configs that run under ``python -m monai.bundle``.

Stored configs call ``initialize``, ``running``, ``bundle_at`` and ``flag``, so those names cannot change.
"""

import atexit
import difflib
import inspect
import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai.bundle import ConfigParser, ConfigWorkflow

from monai_pa import console
from monai_pa.bundle import configs
from monai_pa.bundle.configs import Config
from monai_pa.bundle.loading import Bundle, open_bundle
from monai_pa.bundle.safety import SAFE_EXPRESSION_PATTERN
from monai_pa.errors import InputError, find_input_error
from monai_pa.paths import quote_path

_IDS_READ_BY_MONAI = ("save_execute_config", "finalize")


@dataclass(frozen=True)
class ConfigRun:
    """A config during execution.

    Args:
        parser: holds the config, with its overlays and overrides applied.
        original: the packaged config that it derives from.
        source: the file that error messages name.
    """

    parser: ConfigParser
    original: Config
    source: object

    @property
    def entries(self) -> Config:
        return configs.flatten_config(self.parser.get())

    @property
    def edited_ids(self) -> list[str]:
        """The ids that differ from ``original``, except aliases of ``run``, which the parser expands."""
        return [key for key in configs.find_edited_ids(self.entries, self.original) if self.original.get(key) != "%run"]

    def update(self, entries: Config) -> None:
        """Set ``entries``. This discards every instantiated object, which is then rebuilt on its next use."""
        self.parser.update(configs.normalize_ids(entries))  # pass a copy, because the parser modifies it

    def update_unedited(self, entries: Config) -> None:
        edited_ids = self.edited_ids
        self.update({entry_id: value for entry_id, value in entries.items() if entry_id not in edited_ids})

    def build(self, entry_id: str) -> Any:
        return configs.build_entry(self.parser, entry_id, self.source)

    def resolve_expressions(self, entry_id: str, value: Any) -> Any:
        """Return ``value`` with each non-allowlisted expression replaced by its result, if that is JSON data."""
        if isinstance(value, dict):
            return {key: self.resolve_expressions(f"{entry_id}::{key}", child) for key, child in value.items()}
        if isinstance(value, list):
            return [self.resolve_expressions(f"{entry_id}::{index}", child) for index, child in enumerate(value)]
        if isinstance(value, str) and value.startswith("$") and not SAFE_EXPRESSION_PATTERN.fullmatch(value):
            with suppress(TypeError):
                return json.loads(json.dumps(self.build(entry_id)))
        return value

    def reject_unused_overrides(self) -> None:
        """Raise InputError for overrides that MONAI accepts silently: unread ids, and scalars for components."""
        entries, original = self.entries, self.original
        edited_ids = [key for key in self.edited_ids if not _is_expression_list(entries[key])]
        referenced_ids = {*configs.find_referenced_ids(entries), *_IDS_READ_BY_MONAI}
        invalid_ids = [key for key in edited_ids if isinstance(original.get(key), dict) and _is_literal(entries[key])]
        invalid_ids += [key for key in edited_ids if key not in referenced_ids and key not in original]
        if invalid_ids:
            setting_ids = [key for key, value in original.items() if not isinstance(value, dict | list)]
            matches = difflib.get_close_matches(invalid_ids[0], setting_ids, n=1)
            hint = f" Did you mean --{matches[0]}?" if matches else ""
            raise InputError(f"--{invalid_ids[0].replace('::', '#')} is not a setting of this config.{hint}")
        for entry_id in set(configs.find_referenced_ids(original)).intersection(edited_ids) - referenced_ids:
            raise InputError(f"{self.source}: {entry_id} was changed, but nothing refers to it as @{entry_id}.")


def _is_expression_list(value: Any) -> bool:
    """Return whether ``value`` is a list of expressions, which MONAI can run by its id."""
    return isinstance(value, list) and str(value).startswith(("['$", '["$'))


def _is_literal(value: Any) -> bool:
    return isinstance(value, str | int | float) and not str(value).startswith(("$", "@", "%"))


def initialize(kind: str = "") -> None:
    """Set up console output, reject ineffective overrides, and apply ``bundle_root`` to the running config."""
    if (workflow := _find_calling_workflow()) is None:
        return
    console.configure_logging()
    atexit.unregister(_print_unhandled_input_error)  # a process may run several configs
    atexit.register(_print_unhandled_input_error)
    config_bundle, run = bundle_at(None, workflow.parser["_meta_"]), running(kind)
    run.reject_unused_overrides()
    config_bundle.check_size_entries(run.entries, run.source)
    bundle = run.build("bundle")
    if kind == "evaluate":
        run.update({"classes": "protocol"})
    if bundle.root.resolve() != config_bundle.root.resolve():
        run.update(configs.get_size_entries(bundle.model))
        run.update_unedited(bundle.load_safe_entries("train" if kind == "train" else "inference"))
    elif kind == "evaluate":  # evaluation scores the pipeline of inference.json
        original = configs.load_packaged_config(config_bundle.name, "inference")
        inference = config_bundle.load_config("inference")
        run.update_unedited(configs.select_with_dependencies(inference, configs.PIPELINE_IDS, original))


def running(kind: str) -> ConfigRun:
    """Return the config of this ``kind`` that MONAI is running."""
    if (workflow := _find_calling_workflow()) is None:
        raise InputError(f"{kind}.json must be run by monai.bundle.run or a ConfigWorkflow, which read its metadata.")
    original = configs.load_packaged_config(workflow.parser["_meta_"]["monai_pa"]["bundle"], kind)
    return ConfigRun(workflow.parser, original, workflow.config_root_path / f"{kind}.json")


def bundle_at(bundle_root: Path | str | None, metadata: Mapping[str, Any]) -> Bundle:
    """Open ``bundle_root``. The default is the running config's bundle, not the working directory as usual in MONAI."""
    if bundle_root is not None:
        return open_bundle(parse_path(bundle_root, "bundle_root"))
    workflow = _find_calling_workflow()
    bundle = Bundle.from_metadata(metadata, workflow.config_root_path.parent if workflow else Path())
    if bundle.migrated_configs:
        raise InputError(
            f"{bundle.root}: its configs have an earlier format, which monai-pa reads but MONAI's runner cannot run. "
            "For a bundle with current configs, unzip the result of:\n"
            f"  monai-pa export {quote_path(bundle.root)} -o new.zip"
        )
    return bundle


def flag(value: object, name: str) -> bool:
    """Parse a boolean setting. MONAI's runner passes ``false`` as a string, which is truthy in Python.

    Raises:
        InputError: naming the setting ``name``, unless ``value`` is true, false, 1 or 0.
    """
    if str(value).lower() not in ("true", "false", "1", "0"):
        raise InputError(f"--{name}: {value!r} is neither true nor false.")
    return str(value).lower() in ("true", "1")


def parse_mapping(value: Any, name: str) -> Mapping[str, Any]:
    """Return ``value``, or raise InputError for the setting ``name`` if it is not a mapping."""
    if not isinstance(value, Mapping):
        raise InputError(f"""--{name}: {value!r} is not a mapping. Write it like '{{"spacing": 0.1}}'.""")
    return value


def parse_path(value: Any, name: str) -> Any:
    """Return a path setting as a ``Path``. None and "" are returned unchanged.

    Raises:
        InputError: naming the setting ``name``, for any other type. MONAI's runner parses 2024_01 as the number 202401.
    """
    if value is not None and not isinstance(value, str | Path):
        raise InputError(f"--{name}: was parsed as {value!r}, not as a path. Prefix it with ./ to keep it a string.")
    return value and Path(value)


def _find_calling_workflow() -> ConfigWorkflow | None:
    """Search the call stack: only the workflow knows the config's directory and its entries after overrides."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals["self"], ConfigWorkflow):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None


def _print_unhandled_input_error() -> None:
    """Repeat the message below the traceback, which ends with the RuntimeError that MONAI wraps around it."""
    if input_error := find_input_error(getattr(sys, "last_exc", None)):
        print(f"error: {input_error}", file=sys.stderr)
