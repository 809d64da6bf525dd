"""Label files, and the named segments of 3D Slicer and MITK."""
