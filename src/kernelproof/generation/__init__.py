"""Generates, fits and shrinks cases, without importing torch."""
