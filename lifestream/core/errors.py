"""Errors and warnings of the mathematics, and the wording that messages share."""

from collections.abc import Iterable


class DataError(ValueError):
    """The data or the settings do not allow what was asked. The message says what would."""


class LifestreamWarning(UserWarning):
    """The result stands, but something about it needs a look."""


def listed(names: Iterable[str], most: int = 8) -> str:
    """Users' names, quoted, for a message that stays short however many there are."""
    quoted = [repr(str(name)) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
