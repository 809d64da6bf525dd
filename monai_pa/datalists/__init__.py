"""Lists of labelled cases: their file format, their splits and their checks."""
