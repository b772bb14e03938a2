"""Why a job waits, runs where it does, or was evicted: worked out on demand, from the log."""
