"""Adapting to a state from its own unlabelled rows: aligning it, and predicting in it."""
