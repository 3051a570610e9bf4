"""Compares arrays with expected values and their error bounds."""
