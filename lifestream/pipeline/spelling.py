"""Options as a command spells them, for the terminal and the report."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import Any

from lifestream.core.options import declarations
from lifestream.pipeline.options import FitRequest, HMMOptions, IngestOptions
from lifestream_storage.messages import Option


def as_arguments(options: Mapping[str, Any]) -> list[str]:
    """The words of a command that gives these options."""
    words = []
    for name, value in options.items():
        flag = _spelt(Option(name))[0]
        if isinstance(value, Mapping):
            words += [w for k, v in value.items() for w in (flag.removesuffix("s"), f"{k}={v}")]
        elif isinstance(value, tuple):
            words += [word for item in value for word in (flag, item)]
        else:
            words += _spelt(Option(name, value))
    return words


def as_flag(option: Option) -> str:
    """An option as a command spells it."""
    values = option.value if isinstance(option.value, tuple) else [option.value]
    words = [word for value in values for word in _spelt(Option(option.name, value))]
    return " ".join(shlex.quote(word) if word.isprintable() else repr(word) for word in words)


def _spelt(option: Option) -> list[str]:
    name, value = option.name, option.value
    known = declarations(HMMOptions) | declarations(IngestOptions) | declarations(FitRequest)
    flag = f"--{name.replace('_', '-')}"
    if said := known.get(name):
        if switches := [s for s, (own, _) in said.switches.items() if value in (own, None)]:
            return ["/".join(switches)]
        flag = said.flags[0] if said.flags else flag
    if value is None or isinstance(value, bool):
        return [flag.split("/")[-1 if value is False else 0]]
    return [flag, str(value)]
