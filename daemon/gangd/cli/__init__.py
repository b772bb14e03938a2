"""Argument parsing and rendering. Each command imports only what it needs, to start quickly."""
