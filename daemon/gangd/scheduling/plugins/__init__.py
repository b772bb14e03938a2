"""The built-in policies, one a file. pyproject.toml registers them as a third party would."""
