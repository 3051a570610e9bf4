"""Computes the expected values of a case."""
