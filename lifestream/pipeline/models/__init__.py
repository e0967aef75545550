"""Fitting, evaluating and explaining models, and their versions."""
