"""Replay, verification, what-if and reports: what a log can tell."""
