"""How the estimators behave in a user's session: their warnings, and what `dir` lists."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property

from lifestream.core.errors import DataError, LifestreamWarning


def warn(notes: Iterable[str]) -> None:
    """Give each note as a warning, from the user's own line that led to it."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("lifestream.", "sklearn.")):
        frame, level = frame.f_back, level + 1
    for note in notes:
        warnings.warn(str.__str__(note), LifestreamWarning, stacklevel=level)  # as plain text


class SolvedOnDemand:
    """For an estimator whose attributes are worked out when they are first read.

    scikit-learn reads every attribute that `dir` lists, to complete a name or to show an estimator
    in a notebook. That must not start a calibration, nor fail while there are too few rows.
    """

    def __dir__(self) -> list[str]:
        names = []
        for name in object.__dir__(self):
            computed = isinstance(getattr(type(self), name, None), property | cached_property)
            if not (computed and name.startswith("_")):
                with suppress(AttributeError, DataError):
                    getattr(self, name)
                    names.append(name)
        return names
