"""Verdicts on new rows, and their history."""
