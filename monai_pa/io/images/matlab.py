"""Access to the arrays in a MATLAB file, through h5py for version 7.3 and through pymatreader for earlier versions.

A struct field is named ``scan.image``. A cell of equally shaped arrays, or a field of a struct array, is stacked along
a new last axis and named ``images{:}``. Strings, tables and other objects are skipped.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from monai_pa.io.limits import make_placeholder_array

CELL_SUFFIX = "{:}"
_NUMERIC_CLASSES = ("double", "single", "int", "uint", "logical", "sparse", "unknown")

type VariableShapes = dict[str, tuple[int, ...]]
type VariableLoader = Callable[[str], np.ndarray]
# The name, shape and MATLAB class of each variable, and a function that reads variables by name.
type _FileIndex = tuple[list[tuple[str, tuple[int, ...], str]], Callable[[list[str]], dict[str, Any]]]


def open_matlab_variables(path: Path, stack: ExitStack) -> tuple[VariableShapes, VariableLoader]:
    """Return each array's shape and a loader. Numeric variables are read lazily; structs, cells and text eagerly."""
    import h5py

    warnings.filterwarnings("ignore", module="pymatreader")  # it warns about each object that it skips
    index, read_variables = _index_hdf5_file(path, stack) if h5py.is_hdf5(path) else _index_legacy_file(path)
    shapes = {name: shape for name, shape, kind in index if kind.startswith(_NUMERIC_CLASSES) and name[:1] != "#"}
    # A two-dimensional cell is skipped, because its wavelength axis is unknown.
    nested = [name for name, shape, kind in index if kind in ("struct", "cell", "char") and min(shape, default=1) == 1]
    nested_values = read_variables(nested) if nested else {}
    arrays = {key: array for name in nested for key, array in _flatten_variable(name, nested_values.get(name))}

    def load_variable(name: str) -> np.ndarray:
        if name in arrays:
            return arrays[name]
        value = read_variables([name])[name]
        return np.reshape(value.toarray() if hasattr(value, "toarray") else value, shapes[name])

    return shapes | {name: array.shape for name, array in arrays.items()}, load_variable


def _index_hdf5_file(path: Path, stack: ExitStack) -> _FileIndex:
    """Use h5py directly, because pymatreader's public API rejects HDF5 files that other programs save as .mat."""
    import h5py

    def check_nested_size(name: str, node: Any) -> None:
        if "/" in name and getattr(node, "size", None):
            make_placeholder_array(node.shape, path)

    file = stack.enter_context(h5py.File(path, "r"))
    file.visititems(check_nested_size)
    nodes = {name: file[name] for name in sorted(file) if name != "#refs#"}
    index = [(name, *_describe_node(node)) for name, node in nodes.items() if not isinstance(node, h5py.Datatype)]
    return index, lambda names: {name: _read_node(nodes[name]) for name in names}


def _describe_node(node: Any) -> tuple[tuple[int, ...], str]:
    """Return the MATLAB shape and class of an HDF5 group or dataset. HDF5 stores the axes in reverse order."""
    if "MATLAB_sparse" in node.attrs:  # the attribute is the row count, and "jc" holds the column offsets
        return (int(node.attrs["MATLAB_sparse"]), len(node.get("jc", [0])) - 1), "sparse"
    attribute = node.attrs.get("MATLAB_class", "unknown")
    matlab_class = attribute.decode() if isinstance(attribute, bytes) else str(attribute)
    if isinstance(node, Mapping):
        return (1, 1), matlab_class
    return tuple(map(int, node[()])) if "MATLAB_empty" in node.attrs else node.shape[::-1], matlab_class


def _read_node(node: Any) -> Any:
    """Read a struct as dict, a cell as list, text as str, numbers as a squeezed array and a string object as None."""
    from scipy.sparse import csc_array

    shape, matlab_class = _describe_node(node)
    if matlab_class == "sparse":
        return csc_array(tuple(node[key][()] for key in ("data", "ir", "jc")) if "data" in node else shape, shape)
    if isinstance(node, Mapping):
        return {field: _read_node(child) for field, child in node.items()}
    if matlab_class == "string":
        return None
    if "MATLAB_empty" in node.attrs:
        return np.empty(0)
    values = np.asarray(node[()])
    if values.dtype == object:
        entries = [_read_node(node.file[reference]) for reference in values.flat]
        return entries[0] if len(entries) == 1 and matlab_class == "cell" else entries
    values = values.squeeze().T
    if matlab_class == "char":
        rows = ["".join(map(chr, row.flat)) for row in np.atleast_2d(values)]
        return rows if values.ndim > 1 else rows[0]
    if values.dtype.names == ("real", "imag"):
        values = values["real"] + 1j * values["imag"]
    return values.item() if values.size == 1 else values


def _index_legacy_file(path: Path) -> _FileIndex:
    """List each variable separately, because SciPy's ``whosmat`` fails on a MATLAB object, which has no shape."""
    from pymatreader import read_mat
    from scipy.io import matlab, whosmat

    index = []
    with path.open("rb") as file:
        is_version_4 = matlab.matfile_version(file)[0] == 0
        for _, variable in [("", file)] if is_version_4 else matlab.varmats_from_mat(file):
            with suppress(TypeError):
                index += [entry for entry in whosmat(variable) if not entry[0].startswith("__")]
    return index, partial(read_mat, path)


def _flatten_variable(name: str, value: Any) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the qualified name and the array of every leaf in nested structs and cells."""
    if isinstance(value, dict):
        for field, field_value in value.items():
            yield from _flatten_variable(f"{name}.{field}", field_value)
    elif isinstance(value, list):
        entries = [dict(_flatten_variable("", entry)) for entry in value]
        for key in dict.fromkeys(key for entry in entries for key in entry):
            arrays = {number: entry[key] for number, entry in enumerate(entries, 1) if key in entry}
            layouts = {(array.shape, array.dtype.kind == "U") for array in arrays.values()}
            if len(arrays) == len(entries) and len(layouts) == 1:
                yield f"{name}{key}{CELL_SUFFIX}", np.stack(list(arrays.values()), axis=-1)
            else:
                yield from ((f"{name}{{{number}}}{key}", array) for number, array in arrays.items())
    elif (array := np.asarray(value)).dtype.kind in "buifcU" and array.size:
        yield name, array
