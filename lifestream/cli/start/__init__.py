"""The commands that do several steps at once."""
