"""Runs the tasks that are bound to one machine."""
