"""The ways in which an implementation is called on a case."""
