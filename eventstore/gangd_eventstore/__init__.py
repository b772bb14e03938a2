"""The SQLite log. It knows nothing of scheduling."""
