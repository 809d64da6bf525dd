"""The models of a study. A results directory holds a copy of each, so it needs no path to find them again."""

import hashlib
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from monai_pa.bundle import BUILT_IN_BUNDLES, find_bundle_root, read_metadata
from monai_pa.errors import InputError
from monai_pa.io import create_directory_atomically, translate_write_errors
from monai_pa.paths import get_packaged_directory
from monai_pa.results.records import Json

MODELS_DIRECTORY = ".monai-pa-models"
_JSON_KEYS = ("name", "weights", "digest")
_BUNDLE_FILE_PATTERNS = ("configs/*.json", "models/model.pt", "LICENSE")


@dataclass(frozen=True)
class ModelReference:
    """Identifies a model.

    Attributes:
        name: the name of the bundle's directory or zip, or of a built-in bundle.
        weights: the first 12 hexadecimal digits of the SHA-256 of its weights.
        digest: the hash of its name and files, which names the directory of its copy. None for a built-in bundle.
        source: the bundle that is still to be copied. It is not stored.
    """

    name: str
    weights: str | None = None
    digest: str | None = None
    source: Path | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.name} (weights {self.weights})" if self.weights else self.name

    @classmethod
    def from_bundle(cls, bundle: Path | str, overrides_key: str | None = None) -> ModelReference:
        """Refer to a built-in name, or to a bundle's directory or zip.

        Args:
            overrides_key: the hash of changes that MONAI's runner made to the pipeline. No copy holds those.
        """
        root = find_bundle_root(bundle).resolve()
        weights = str(read_metadata(root)["monai_pa"].get("weights_sha256"))[:12]
        if overrides_key:
            return cls(root.name, weights, f"overridden-{overrides_key}")
        if root == (get_packaged_directory("bundles") / root.name).resolve():
            return cls(root.name)
        digest = hashlib.sha256(os.fsencode(root.name))
        for path in _list_bundle_files(root):
            digest.update(path.read_bytes())
        return cls(root.name, weights, digest.hexdigest()[:16], root)

    @classmethod
    def from_json(cls, content: Json | str) -> ModelReference:
        reference = cls(content) if isinstance(content, str) else cls(*map(content.__getitem__, _JSON_KEYS))
        if any(Path(part).name != part for part in (reference.name, reference.digest or "")):
            raise InputError(f"the model {reference.name} is a path. Give it with --model instead.")
        if not reference.digest and reference.name not in BUILT_IN_BUNDLES:
            raise InputError(f"the model {reference.name} is not built in. Give it with --model instead.")
        return reference

    def to_json(self) -> Json | str:
        values = self.name, self.weights, self.digest
        return dict(zip(_JSON_KEYS, values, strict=True)) if self.digest else self.name

    def locate(self, directory: Path) -> Path:
        """Return the bundle's path, for a results directory.

        Raises:
            InputError: the directory holds no copy of it.
        """
        if not self.digest:
            return get_packaged_directory("bundles") / self.name
        if not (path := directory / MODELS_DIRECTORY / self.digest / self.name).exists():
            raise InputError(
                f"{directory}: holds no copy of the study's model, {self}. Give it again in the same way, give another "
                "with --model, or use the shipped models with --reset model."
            )
        return path


def store_models(directory: Path, models: Iterable[ModelReference]) -> None:
    """Copy the models that have a ``source`` into a results directory, unless they are there."""
    for model in models:
        target = directory / MODELS_DIRECTORY / str(model.digest)
        if model.source is None or target.exists():
            continue
        with translate_write_errors(target), create_directory_atomically(target) as stage:
            for path in _list_bundle_files(model.source):
                copy_path = stage / path.relative_to(model.source.parent)
                copy_path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy_path)


def delete_unused_models(directory: Path, models: Iterable[ModelReference]) -> None:
    digests = {model.digest for model in models}
    for path in (directory / MODELS_DIRECTORY).glob("*"):
        if path.name not in digests:
            shutil.rmtree(path, ignore_errors=True)


def _list_bundle_files(root: Path) -> list[Path]:
    """The files that a bundle needs to predict and to be fine-tuned. A linked licence could be any private file."""
    if root.is_file():
        return [root]
    paths = (path for pattern in _BUNDLE_FILE_PATTERNS for path in sorted(root.glob(pattern)))
    return [path for path in paths if not (path.name == "LICENSE" and path.is_symlink())]
