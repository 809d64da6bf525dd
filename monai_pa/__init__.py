"""Tissue segmentation of multispectral photoacoustic and ultrasound images.

One scan in memory:
    >>> scan = monai_pa.Scan.from_arrays(pa=pa, us=us, axes="wzx", wavelengths_nm=[750, 850], spacing_mm=0.1)
    >>> result = monai_pa.analyze_scan(scan)
    >>> result.vessels, result.plot()

A study:
    >>> monai_pa.segment("scans", "results", cases="subjects.csv")
    >>> study = monai_pa.load_results("results")
    >>> study.compare_groups("fat_thickness_mm", by="group", within="visit")
"""

import os as _os  # private, so that completion offers only the public names

import lazy_loader as _lazy_loader

# On Linux, idle torch threads spin for milliseconds, which stalls training when another process occupies a core.
# A short spin costs nothing on an idle machine. OpenMP reads the variable when torch is first imported.
_os.environ.setdefault("GOMP_SPINCOUNT", "5000")

__version__ = "0.6.0"

# __init__.pyi lists the public names. Each is imported on first access, because importing torch takes seconds.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
