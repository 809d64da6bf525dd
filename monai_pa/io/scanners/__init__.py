"""Readers for the recording formats of scanners, and the conversion of a recording to a scan."""
