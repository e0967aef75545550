"""Forgetting rows, finding damage and cleaning up."""
