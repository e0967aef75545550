"""Errors and warnings of the mathematics."""


class DataError(ValueError):
    """The data or the settings do not allow what was asked. The message says what would."""


class LifestreamWarning(UserWarning):
    """The result stands, but something about it needs a look."""
