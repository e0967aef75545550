"""How large an input may be, and the refusals past that."""

from __future__ import annotations

from lifestream_storage.errors import InputError

MAX_FEATURES = 200_000
MAX_DENSE_FEATURES = 8_192
"""Past this, features × features matrices are too large, and a fit needs `--rank`."""
MAX_STATES = 100_000
MAX_CLASSES = 10_000


def _memory(numbers: int) -> str:
    size = 8.0 * numbers
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} {unit}"
        size /= 1000
    return f"{size:,.0f} TB"


def check_features(where: str, features: int) -> None:
    """Refuse more than `MAX_FEATURES` features."""
    if features > MAX_FEATURES:
        raise InputError(
            f"{where} has {features:,} features, and the limit is {MAX_FEATURES:,}. One "
            f"covariance matrix would need {_memory(features**2)}. Leave columns out with "
            "--exclude, or transpose the table if it has one row per feature."
        )


def check_states(where: str, states: int, features: int) -> None:
    """Refuse more than `MAX_STATES` states."""
    if states > MAX_STATES:
        each = min(features, MAX_DENSE_FEATURES) ** 2 + features + 1
        raise InputError(
            f"{where} has at least {states:,} states, and the limit is {MAX_STATES:,}. Their "
            f"moments would need {_memory(states * each)}. Name a coarser column with "
            "--state-column, or cut a time column with --state-from day or month."
        )


def check_classes(where: str, classes: int, features: int) -> None:
    """Refuse more than `MAX_CLASSES` classes."""
    if classes > MAX_CLASSES:
        raise InputError(
            f"{where} has at least {classes:,} classes, and the limit is {MAX_CLASSES:,}. Their "
            f"means would need {_memory(classes * features)} in every state. Pass --target-type "
            "numeric if the target is a quantity, or name a coarser --target."
        )
