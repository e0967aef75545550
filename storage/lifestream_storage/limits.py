"""How large an input may be, and the refusals past that."""

from __future__ import annotations

from rich.filesize import decimal

from lifestream_storage.errors import InputError
from lifestream_storage.messages import Message, Option

MAX_FEATURES = 200_000
MAX_DENSE_FEATURES = 8_192
"""Past this, features × features matrices are too large, and a fit needs a `rank`."""
MAX_STATES = 100_000
MAX_CLASSES = 10_000
MAX_LEVELS = 1_000
"""The most levels of one category in one input."""
MOST_USED_LEVELS = 100
"""The most levels of one category to which a model gives features."""


def _too_many(where: str, limit: int, need: str, numbers: int, *remedy: str | Option) -> InputError:
    problem = f"{where}, and the limit is {limit:,}. {need} would need {decimal(8 * numbers)}. "
    return InputError(Message(problem, *remedy))


def check_features(where: str, features: int) -> None:
    """Refuse more than `MAX_FEATURES` features."""
    if features > MAX_FEATURES:
        where = f"{where} has {features:,} features"
        remedy = "Transpose it if it has one row per feature, or use ", Option("exclude"), "."
        raise _too_many(where, MAX_FEATURES, "One covariance matrix", features**2, *remedy)


def check_encoded(where: str, columns: int, indicators: int) -> None:
    """Refuse columns whose levels and gaps would make their moments too large.

    Columns that are many by themselves are projected first, and so need no indicators.
    """
    if columns <= MAX_DENSE_FEATURES // 2 and (width := columns + indicators) > MAX_DENSE_FEATURES:
        where = f"{where} has at least {width:,} columns once its categories are encoded"
        remedy = "Group their levels, or leave some out with ", Option("exclude"), "."
        raise _too_many(where, MAX_DENSE_FEATURES, "One covariance matrix", width**2, *remedy)


def check_states(where: str, states: int, features: int) -> None:
    """Refuse more than `MAX_STATES` states."""
    if states > MAX_STATES:
        where = f"{where} has at least {states:,} states"
        each = min(features, MAX_DENSE_FEATURES) ** 2 + features + 1
        remedy = "Name a coarser column, or cut times with ", Option("state_from", "month"), "."
        raise _too_many(where, MAX_STATES, "Their moments", states * each, *remedy)


def check_classes(where: str, classes: int, features: int) -> None:
    """Refuse more than `MAX_CLASSES` classes."""
    if classes > MAX_CLASSES:
        where = f"{where} has at least {classes:,} classes"
        remedy = "Name a coarser target or, for a quantity, pass ", Option("target_type", "numeric")
        raise _too_many(where, MAX_CLASSES, "Each state's means", classes * features, *remedy, ".")
