"""Files in and out: the one home of axis order, units and affines."""

from monai_pa.io.absorbers import read_spectra
from monai_pa.io.atomic import (
    STAGING_SUFFIX,
    WriteError,
    create_directory_atomically,
    translate_write_errors,
    write_file_atomically,
    write_json,
)
from monai_pa.io.discovery import ScanFiles, find_label_files, find_labelled_scans, find_scans, make_ids_unique
from monai_pa.io.formats import RECORDING_SUFFIXES, get_image_stem, get_image_suffix, read_image
from monai_pa.io.frame_buffer import release_pages
from monai_pa.io.images.arrays import list_variable_roles
from monai_pa.io.images.image import (
    LASER_RANGE_NM,
    ReadRequest,
    get_affine_spacing,
    make_grid_affine,
    make_upright_affine,
)
from monai_pa.io.images.nifti import CONVERTED_FROM_KEY, save_scan, write_nifti
from monai_pa.io.images.sidecar import read_sidecar
from monai_pa.io.labels.loading import load_label, load_scan_mask
from monai_pa.io.labels.segments import find_class_value
from monai_pa.io.labels.slicer import write_slicer
from monai_pa.io.limits import MAX_PIXELS, MAX_SWEEP_VALUES
from monai_pa.io.loading import load_scan
from monai_pa.io.manifest import (
    ARCHIVE_DIRECTORY,
    MANIFEST_FILENAME,
    MAPS_DIRECTORY,
    MODEL_DIRECTORIES,
    RESULTS_LOCK_FILENAME,
    Manifest,
    find_archive_directory,
    list_relative_files,
    read_manifest_entries,
)
from monai_pa.io.names import ROLES, make_path_resolver, normalize_name, parse_id_and_role
from monai_pa.io.option_scope import check_options_apply
from monai_pa.io.options import MAX_WATER_PATH_MM, ReadOptions
from monai_pa.io.outlines import rasterize_outlines
from monai_pa.io.probes import is_probe_table
from monai_pa.io.scanners.water import compute_water_speed_m_s
from monai_pa.io.tables import TableRow, read_table, write_csv
from monai_pa.io.times import get_frame_times

__all__ = [
    "ARCHIVE_DIRECTORY",
    "CONVERTED_FROM_KEY",
    "LASER_RANGE_NM",
    "MANIFEST_FILENAME",
    "MAPS_DIRECTORY",
    "MAX_PIXELS",
    "MAX_SWEEP_VALUES",
    "MAX_WATER_PATH_MM",
    "MODEL_DIRECTORIES",
    "RECORDING_SUFFIXES",
    "RESULTS_LOCK_FILENAME",
    "ROLES",
    "STAGING_SUFFIX",
    "Manifest",
    "ReadOptions",
    "ReadRequest",
    "ScanFiles",
    "TableRow",
    "WriteError",
    "check_options_apply",
    "compute_water_speed_m_s",
    "create_directory_atomically",
    "find_archive_directory",
    "find_class_value",
    "find_label_files",
    "find_labelled_scans",
    "find_scans",
    "get_affine_spacing",
    "get_frame_times",
    "get_image_stem",
    "get_image_suffix",
    "is_probe_table",
    "list_relative_files",
    "list_variable_roles",
    "load_label",
    "load_scan",
    "load_scan_mask",
    "make_grid_affine",
    "make_ids_unique",
    "make_path_resolver",
    "make_upright_affine",
    "normalize_name",
    "parse_id_and_role",
    "rasterize_outlines",
    "read_image",
    "read_manifest_entries",
    "read_sidecar",
    "read_spectra",
    "read_table",
    "release_pages",
    "save_scan",
    "translate_write_errors",
    "write_csv",
    "write_file_atomically",
    "write_json",
    "write_nifti",
    "write_slicer",
]
