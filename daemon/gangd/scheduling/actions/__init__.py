"""The steps of a cycle, one a file."""
