"""Runs the checks, and aggregates their results into a report."""
