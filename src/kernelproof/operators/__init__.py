"""The declaration of operators, and their registry. No module in this package imports torch."""
