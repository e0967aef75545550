"""The commands that take in rows, learn a model and judge it."""
