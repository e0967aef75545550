"""Predicting in a new state, with every choice made on held-out states."""
