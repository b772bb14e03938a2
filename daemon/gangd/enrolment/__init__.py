"""Setting a real cluster up, and checking the result."""
