"""Splits by subject. Scans of one subject are correlated, so no test subject occurs in another split."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from monai_pa.datalists.cases import Case, DataList
from monai_pa.errors import InputError
from monai_pa.io import normalize_name

TEST_SUBJECT_FRACTION = 0.2  # 2 of 10 in the paper
CASES_PER_VALIDATION_CASE = 24  # 6 of 144 in the paper


def split_by_subject(data: DataList, seed: int) -> DataList:
    """Return a random split of ``data``. The test split is empty if a case has no subject, or there is only one."""
    subjects = _shuffle_subjects(data.cases, seed)
    count = max(1, round(TEST_SUBJECT_FRACTION * len(subjects))) if len(subjects) > 1 and "" not in subjects else 0
    return split_by_test_subjects(data, subjects[:count], seed)


def split_by_test_subjects(data: DataList, subject_keys: Collection[str], seed: int) -> DataList:
    """Return ``data`` with ``subject_keys`` as the test split, and a random sample of the other cases as validation."""
    others = [case for case in data.cases if case.subject_key not in subject_keys]
    sample = set(np.random.default_rng(seed).permutation(len(others))[: len(others) // CASES_PER_VALIDATION_CASE])
    return replace(
        data,
        training=tuple(case for index, case in enumerate(others) if index not in sample),
        validation=tuple(case for index, case in enumerate(others) if index in sample),
        test=tuple(case for case in data.cases if case.subject_key in subject_keys),
    )


def make_folds(data: DataList, fold_count: int, seed: int) -> list[DataList]:
    """Return ``fold_count`` cross-validation splits of ``data``. Each subject is tested in exactly one.

    Raises:
        InputError: if a case has no subject, or ``fold_count`` is below 2 or above the number of subjects.
    """
    subjects = _shuffle_subjects(data.cases, seed)
    if "" in subjects or not 2 <= fold_count <= len(subjects):
        cause = "some cases have none" if "" in subjects else f"it has {len(subjects)}"
        raise InputError(
            f"{data.path}: {fold_count} folds need {fold_count} or more subjects, and {cause}. "
            "Add subjects or use fewer folds."
        )
    return [split_by_test_subjects(data, subjects[fold::fold_count], seed) for fold in range(fold_count)]


def split_by_site(data: DataList, site: str) -> DataList:
    """Return the paper's robustness split of ``data``: test on ``site``, and train and validate on the other sites.

    Raises:
        InputError: if no training case or no test case remains.
    """
    site_key = normalize_name(site)
    training, validation = (
        tuple(case for case in cases if case.site and normalize_name(case.site) != site_key)
        for cases in (data.training, data.validation)
    )
    test = tuple(case for case in data.test if case.site and normalize_name(case.site) == site_key)
    if not training or not test:
        sites = ", ".join(sorted({case.site for case in data.cases if case.site})) or "none"
        raise InputError(
            f"{data.path}: holding out the site {site!r} needs test cases from it and training cases from another. "
            f"The list's sites: {sites}. Choose one with --hold-out-site."
        )
    return replace(data, training=training, validation=validation, test=test)


def _shuffle_subjects(cases: Sequence[Case], seed: int) -> list[str]:
    subjects = sorted({case.subject_key for case in cases})
    return [subjects[index] for index in np.random.default_rng(seed).permutation(len(subjects))]
