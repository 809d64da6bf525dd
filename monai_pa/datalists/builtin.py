"""The built-in simulated cohort, which is the default data."""

import logging
import shutil
from pathlib import Path

from filelock import FileLock

from monai_pa.datalists.cases import DataList
from monai_pa.datalists.file import read_datalist
from monai_pa.paths import get_cache_directory, get_packaged_directory

log = logging.getLogger(__name__)

COHORT_REVISION = 1  # increment it when the simulator's default output changes, to invalidate cached cohorts


def ensure_cohort_directory() -> Path:
    """Return the cohort's directory in the user's cache, simulating the cohort on first use."""
    directory = get_cache_directory() / f"cohort-{COHORT_REVISION}"
    with FileLock(directory.with_suffix(".lock")):
        if not directory.is_dir():
            from monai_pa.datalists.cohort import simulate

            for partial_directory in directory.parent.glob(f".*-{directory.name}"):
                shutil.rmtree(partial_directory)
            log.info(f"Simulating the built-in cohort into {directory}. This happens once.")
            simulate(directory)
    return directory


def open_datalist(path: Path | str | None = None, dataset_dir: Path | str | None = None) -> DataList:
    """Read a data list.

    Args:
        path: the JSON file; by default the paper's split of the built-in cohort.
        dataset_dir: the base of relative paths; by default the directory of ``path``.

    Raises:
        InputError: if the file is unreadable or invalid.
    """
    path = Path(path) if path else get_packaged_directory("data_lists") / "feasibility.json"
    return read_datalist(path, Path(dataset_dir) if dataset_dir else None, ensure_cohort_directory)
