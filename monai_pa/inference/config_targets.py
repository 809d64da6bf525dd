"""The names by which ``inference.json`` runs ``monai-pa segment``. Settings arrive as MONAI's runner parsed them."""

import json
from typing import Any

from monai_pa.bundle import PIPELINE_IDS, flag, parse_mapping, parse_path, runner, select_with_dependencies
from monai_pa.datalists import ScanSource, list_scan_sources
from monai_pa.errors import InputError
from monai_pa.inference.segmenter import Segmenter
from monai_pa.workflows.segment import segment_sources


def scans_to_segment(dataset_dir: Any, data_list: Any, read_options: Any, **more_options: Any) -> list[ScanSource]:
    """List the scans of ``data_list``, or else of ``dataset_dir``, or else the built-in cohort's test scans."""
    directory = parse_path(dataset_dir, "dataset_dir")
    more_options = {name: value for name, value in more_options.items() if value is not None}
    options = {**parse_mapping(read_options, "read_options"), **more_options}
    return list_scan_sources(parse_path(data_list, "data_list") or directory, options, directory)


class Segmentation:
    """Takes the place of the evaluator in other bundles. The settings are those of ``monai_pa.segment``.

    A config always has a value for each setting, so a default value counts as an omitted option. ``data_list`` and
    ``dataset_dir`` are already part of ``scans``.
    """

    def __init__(
        self,
        segmenter: Segmenter,
        scans: list[ScanSource],
        output_dir: Any,
        masks_only: Any,
        format: str,
        data_list: Any = None,
        dataset_dir: Any = None,
        maps: Any = False,
        cases: Any = None,
        reset: Any = None,
        **settings: Any,
    ) -> None:
        self._segmenter, self._scans, self._output_directory = segmenter, scans, parse_path(output_dir, "output_dir")
        self._masks_only, self._reset = flag(masks_only, "masks_only"), reset
        self._options = settings | {
            "classes": "anatomy" if segmenter.label_map.tissue_subclasses else None,
            "format": None if format == "nifti" else str(format),
            "maps": flag(maps, "maps") or None,
            "cases": parse_path(cases, "cases"),
        }

    def run(self) -> dict[str, Any]:
        """Segment the scans, and return the masks' paths by scan id."""
        return segment_sources(
            self._scans,
            self._output_directory,
            self._options,
            segmenter=self._segmenter,
            pipeline_overrides=self._find_pipeline_overrides(),
            reset=self._reset,
            masks_only=self._masks_only,
        )

    def _find_pipeline_overrides(self) -> str | None:
        """Return the running pipeline as text, if overrides make it differ from the bundle's own."""
        try:
            config = runner.running("inference")
        except InputError:  # built by a ConfigParser, which has no overrides to report
            return None
        configs = config.entries, self._segmenter.bundle.load_config("inference")
        running, stored = (select_with_dependencies(entries, PIPELINE_IDS, config.original) for entries in configs)
        return None if running == stored else json.dumps(running, default=str)
