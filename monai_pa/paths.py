"""Locations of packaged data, the cache and scratch files."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import platformdirs

from monai_pa.errors import InputError


def get_packaged_directory(name: str) -> Path:
    """Locate ``bundles`` or ``data_lists``, which are inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def quote_path(path: Path) -> str:
    """Quote ``path`` for this platform's shell."""
    return subprocess.list2cmdline([path]) if os.name == "nt" else shlex.quote(str(path))


def get_cache_directory() -> Path:
    path = Path(os.environ.get("MONAI_PA_CACHE") or platformdirs.user_cache_path("monai-pa"))
    path.mkdir(parents=True, exist_ok=True)
    return path


@contextmanager
def open_scratch_file() -> Iterator[IO[bytes]]:
    """Open an anonymous file in the cache directory, since the system's temporary directory may be a RAM disk."""
    try:
        with tempfile.TemporaryFile(dir=get_cache_directory()) as file:
            yield file
    except OSError as error:
        raise InputError(
            f"{get_cache_directory()}: cannot write a scratch file ({error.strerror}). Free some space, or set "
            "MONAI_PA_CACHE to a directory on another disk."
        ) from error
