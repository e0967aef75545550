"""Judging a method on states that it did not learn from. Every job does so through this package.

`folds` deals the states, `rows` gives each one's rows, `metrics` scores outputs on them, `ridge`
is the linear predictor from moments, and `bounds` says what the states' scores show.
"""
