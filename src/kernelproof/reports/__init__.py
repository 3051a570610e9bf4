"""Renders a report for the terminal, a browser and CI, and compares two reports."""
