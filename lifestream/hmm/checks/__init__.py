"""Judging a stream: its `profile`, the `limits`, the `drift` test, and `watch` for a verdict."""
