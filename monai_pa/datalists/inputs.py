"""The scans that a command is given, as files, directories, data lists or case tables."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from monai_pa.datalists.builtin import open_datalist
from monai_pa.datalists.case_table import Cells, drop_path_columns, read_datalist_columns, read_scans_from_table
from monai_pa.io import (
    ARCHIVE_DIRECTORY,
    MAPS_DIRECTORY,
    MODEL_DIRECTORIES,
    RESULTS_LOCK_FILENAME,
    Manifest,
    ReadOptions,
    ScanFiles,
    check_options_apply,
    find_scans,
    get_image_stem,
    get_image_suffix,
    make_ids_unique,
)
from monai_pa.labels import ANATOMY, LabelMap

log = logging.getLogger(__name__)

type Inputs = Path | str | Iterable[Path | str]

_TABLE_SUFFIXES = (".csv", ".tsv")


@dataclass(frozen=True, eq=False)
class ScanSource:
    """One input scan of a command. Options are unparsed, as ``ReadOptions.parse`` takes them.

    Attributes:
        files: the scan's files.
        read_options: the options that the command was given.
        list_options: the options of the data list that names the scan. None if no list or table names it.
        columns: the user's own columns from that list or table. None if no list or table names the scan.
    """

    files: ScanFiles
    read_options: Mapping[str, Any] = field(default_factory=dict)
    list_options: Mapping[str, Any] | None = None
    columns: Cells | None = None

    @property
    def named_label_map(self) -> LabelMap | None:
        """The class names that the scan's data list gives, if it gives any."""
        return None if self.files.label_map == ANATOMY else self.files.label_map

    def parse_options(self) -> ReadOptions:
        return ReadOptions.parse(**{**(self.list_options or {}), **self.read_options})


def to_path_list(inputs: Inputs) -> list[Path]:
    """Return one path or an iterable of paths as a list."""
    return [Path(inputs)] if isinstance(inputs, Path | str) else list(map(Path, inputs))


def list_scan_sources(
    inputs: Inputs | None,
    read_options: Mapping[str, Any],
    dataset_dir: Path | None = None,
    *,
    measuring: bool = True,
    masks: Path | None = None,
) -> list[ScanSource]:
    """List the scans of ``inputs``, each once and with a unique id.

    Args:
        inputs: files, directories, data lists or tables. None is the test split of the built-in cohort.
        read_options: the command's read options. Those that are None count as omitted.
        dataset_dir: where a data list's relative paths start.
        measuring, masks: as for ``check_options_apply``.

    Raises:
        InputError: a list or table cannot be read, or an option applies to none of the scans.
    """
    read_options = {name: value for name, value in read_options.items() if value is not None}
    option_names = ReadOptions.parse(**read_options).specified_values
    paths = [] if inputs is None else to_path_list(inputs)
    images = [path for path in paths if path.suffix.lower() not in (".json", *_TABLE_SUFFIXES)]
    # A shell pattern such as scans/* also matches the sidecars.
    sidecars = {path.parent / f"{get_image_stem(path)}.json" for path in images if get_image_suffix(path)}
    list_paths = [path for path in paths if path.suffix.lower() == ".json" and path not in sidecars]

    sources = {files: ScanSource(files, read_options) for files in _drop_result_copies(find_scans(images), images)}
    for table in (path for path in paths if path.suffix.lower() in _TABLE_SUFFIXES):
        for files, cells in read_scans_from_table(table).items():
            sources[files] = ScanSource(files, read_options, {}, drop_path_columns(cells))
    for path in [None] if inputs is None else list_paths:
        data = open_datalist(path, dataset_dir)
        columns = read_datalist_columns(path, dataset_dir) if path else {}
        for files in map(data.get_scan_files, data.cases if path else data.test):
            cells = drop_path_columns(columns.get(files.path, {}))
            sources[files] = ScanSource(files, read_options, data.read_options, cells)

    parsed = ((files, source.parse_options()) for files, source in sources.items())
    check_options_apply(parsed, option_names, measuring=measuring, masks=masks)
    unique_files = make_ids_unique(list(sources))
    return [replace(source, files=files) for files, source in zip(unique_files, sources.values(), strict=True)]


def _drop_result_copies(scans: list[ScanFiles], input_paths: list[Path]) -> list[ScanFiles]:
    """A results directory may lie inside an input directory. Its copies, maps and archived files are not inputs."""
    resolve, open_manifest = cache(Path.resolve), cache(Manifest)
    roots = {path.resolve() for path in input_paths}
    resolved_paths = {files: resolve(files.path.parent) / files.path.name for files in scans}
    all_inputs = roots | set(resolved_paths.values())
    labels_by_original, retained = {}, []
    for files, path in resolved_paths.items():
        entry = open_manifest(path.parent).files.get(path.name)
        if entry and entry.source and all_inputs & {entry.source, *entry.source.parents}:
            labels_by_original[entry.source] = files.label
        elif not _is_in_auxiliary_directory(path, roots):
            retained.append(files)
    if len(retained) in (0, len(scans)):
        return scans
    if labels_by_original:
        log.info(f"Skipping {len(labels_by_original)} scan(s) that earlier runs copied into their results.")
    # A scan and its copy had the same id, so both were prefixed with their directory's name. Undo that.
    ids = {files.path: files.id for files in find_scans(files.path for files in retained if files.path.is_file())}
    return [
        replace(
            files, id=ids.get(files.path, files.id), label=files.label or labels_by_original.get(resolved_paths[files])
        )
        for files in retained
    ]


def _is_in_auxiliary_directory(path: Path, roots: set[Path]) -> bool:
    """Whether ``path`` is under a results directory's archive, maps or models, which the user did not name."""
    for ancestor in (path, *path.parents):
        if ancestor in roots:
            break
        is_auxiliary = ancestor.name in (ARCHIVE_DIRECTORY, MAPS_DIRECTORY, *MODEL_DIRECTORIES)
        if is_auxiliary and ancestor.with_name(RESULTS_LOCK_FILENAME).exists():
            return True
    return False
