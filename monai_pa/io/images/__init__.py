"""Readers of image file formats, and the assembly of their images into a Scan."""
