"""Executes one request on an implementation, in this process or in a sandbox."""
