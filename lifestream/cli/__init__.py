"""The `lifestream` command. Each command imports what it needs only when it runs."""

from lifestream.cli.app import main

__all__ = ["main"]
