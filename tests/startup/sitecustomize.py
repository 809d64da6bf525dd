"""Garbage collector settings for the tests' subprocesses. ``conftest.py`` adds this directory to ``PYTHONPATH``."""

import gc

# Importing torch and MONAI creates long-lived objects, which every full collection traverses.
gc.set_threshold(200_000)
