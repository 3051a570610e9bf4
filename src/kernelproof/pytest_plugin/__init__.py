"""The pytest plugin, whose hooks are in `hooks`."""
