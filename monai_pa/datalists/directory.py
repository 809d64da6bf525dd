"""Cases, subjects and class names from a directory of labelled scans."""

import json
import logging
import re
import unicodedata
from collections.abc import Collection
from pathlib import Path

from monai_pa.datalists.cases import METADATA_FIELDS, Case
from monai_pa.errors import InputError, translate_read_errors
from monai_pa.io import Manifest, find_labelled_scans, normalize_name, parse_id_and_role
from monai_pa.labels import LabelMap

log = logging.getLogger(__name__)

LABEL_NAMES_FILENAME = "label_names.json"


def read_label_names(directory: Path) -> LabelMap | None:
    """Return the label map of a ``directory`` to which the user added classes, or None if it has no such file."""
    if not (path := directory / LABEL_NAMES_FILENAME).is_file():
        return None
    with translate_read_errors(path, "JSON"):
        return LabelMap.parse(json.loads(path.read_bytes()), path).with_subclasses


def find_cases_in_directory(directory: Path) -> tuple[Case, ...]:
    """Return the scans in ``directory`` that have a label file. Predicted masks do not count as labels.

    Raises:
        InputError: if no scan has a label, or the files of a labelled scan are ambiguous.
    """
    labelled, unlabelled = find_labelled_scans(directory)
    if edited := _find_edited_masks(directory, unlabelled):
        remedy = "To train on one, save it as <id>_label, not <id>_seg."
        log.warning(f"{len(edited)} mask(s) were edited, such as {edited[0]}. {remedy}")
    if not labelled:
        raise InputError(
            f"{directory}: none of its {len(unlabelled)} scan(s) has a label. Save each next to its scan as <id>_label."
        )
    if ambiguous := next((files for files in labelled if not (files.pa or files.us)), None):
        raise InputError(f"{ambiguous.path}: its name specifies no modality. End it in _pa or _us, or convert it.")
    if problem := next((files.error_message for files in labelled if files.error_message), None):
        raise InputError(problem)
    if unlabelled:
        log.info(f"{len(unlabelled)} of {len(unlabelled) + len(labelled)} scans have no label, and are left out.")
    return tuple(map(Case, labelled))


def assign_subjects(cases: tuple[Case, ...], pattern: re.Pattern[str]) -> tuple[Case, ...]:
    """Return ``cases`` with the subject, site and side that the groups of those names in ``pattern`` find in each id.

    Without a group named ``subject``, the subject is the first group, or else the entire match.

    Raises:
        InputError: if ``pattern`` does not match an id.
    """
    updated = []
    for case in cases:
        if not (match := pattern.search(unicodedata.normalize("NFC", case.id))) or not match[0]:
            raise InputError(f"--subject-pattern: {pattern.pattern} matches nothing in the id {case.id}. Correct it.")
        groups = {"subject": match[min(1, pattern.groups)], **match.groupdict()}
        updated.append(Case(case.files, *(groups.get(name) or getattr(case, name) for name in METADATA_FIELDS)))
    return tuple(updated)


def _find_edited_masks(directory: Path, unlabelled_ids: Collection[str]) -> list[Path]:
    manifest, edited = Manifest(directory), []
    for path in (directory / name for name in manifest.files):
        scan_id, role = parse_id_and_role(path)
        is_mask = role == "seg" and normalize_name(scan_id) in unlabelled_ids and path.is_file()
        if is_mask and not manifest.is_unmodified(path):
            edited.append(path)
    return edited
