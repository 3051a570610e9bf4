"""Adapts other libraries as implementations. An adapter never copies a tensor, since a copy could hide a bug."""
