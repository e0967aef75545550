"""Linear features that depend least on the state."""
