"""The files that users write, turned into events and config."""
