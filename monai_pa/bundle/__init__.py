"""MONAI bundles, read as data and written whole."""
