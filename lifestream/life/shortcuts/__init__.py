"""Finding a shortcut by what it does. See docs/shortcuts.md.

The predictor leans on it, its relation to the target changes with the state by more than ordinary
differences explain, and a steady predictor remains without it. `effects` tests the moments for
that, `attributes` tests a sample of rows, and `ranking` puts what they find last in a model.
"""
