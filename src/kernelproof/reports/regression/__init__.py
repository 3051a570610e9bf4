"""Finds what a new report has lost against a baseline."""
