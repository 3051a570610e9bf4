"""The built-in operators. Every module with an `OPERATORS` list is registered."""
