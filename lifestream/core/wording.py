"""Phrases that messages share."""

from collections.abc import Callable, Iterable
from itertools import islice
from numbers import Integral, Real

_NAMED = 3


def listed(names: Iterable[str], most: int = 8) -> str:
    """Users' names, quoted, for a message that stays short however many there are."""
    quoted = [repr(str(name)) for name in names]
    rest = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def leaders(shares: dict[str, float], shown: Callable[[str], str] = str) -> str:
    """The largest few shares, as text."""
    least = max(shares.values(), default=0) / 10
    named = islice(((n, share) for n, share in shares.items() if share >= least), _NAMED)
    return ", ".join(f"{shown(name)!r} {share:.{int(share < 0.02)}%}" for name, share in named)


def as_text(value: object) -> str:
    """A tag's name. The number 7 is one state, whether it is held as an integer or a float."""
    if isinstance(value, Real) and not isinstance(value, Integral) and float(value).is_integer():
        return str(int(float(value)))
    return value.decode() if isinstance(value, bytes) else str(value)
