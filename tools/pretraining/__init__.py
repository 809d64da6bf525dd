"""Pretraining of the shipped weights on simulated scans and public images of people. ``make weights`` runs it."""
