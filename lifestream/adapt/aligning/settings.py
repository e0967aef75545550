"""The choices that define an alignment. A field here is an option of every interface."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from lifestream.core.options import Options, option

ALIGNMENT = "The alignment"


@dataclass(eq=False, repr=False, kw_only=True)
class AlignParameters:
    match: Literal["auto", "means", "scales", "covariance"] = option(
        "auto",
        'What is matched: the means, the scales too, or the whole covariance. "auto" matches '
        "a scale as far as the state's types of rows agree on it.",
        None,
        ALIGNMENT,
    )
    reference: str | None = option(
        None, "The state onto which the others are moved, in place of the pool.", "STATE", ALIGNMENT
    )
    mix: Literal["auto", "same"] = option(
        "auto",
        '"auto" allows for states that hold other shares of classes or types of rows. "same" '
        "says that all hold the same, so that every difference is removed.",
        None,
        ALIGNMENT,
    )
    keep_zeros: bool = option(
        False, "Leave zeros as they are, and learn from the other values only.", None, ALIGNMENT
    )
    nonnegative: bool = option(
        False, "Stop at zero any value that would turn negative.", None, ALIGNMENT
    )


@dataclass
class AlignSettings(AlignParameters, Options):
    """The settings, checked."""
