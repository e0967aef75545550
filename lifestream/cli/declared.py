"""Declared options as a command's flags, and flags as the values that the steps take."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from functools import partial, wraps
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from lifestream.core.options import Options, alternatives, declarations
from lifestream_storage.errors import InputError

Given = dict[str, Any]
"""The options that the user gave, by their names in Python."""


@dataclass(frozen=True)
class Flag:
    """One way of giving an option."""

    option: str
    spellings: tuple[str, ...]
    type: Any
    value: Callable[[Any], Any]
    """From what typer parsed to the option's value."""
    shown: Mapping[str, Any]

    @property
    def key(self) -> str:
        return "flag" + self.spellings[0].partition("/")[0].replace("-", "_")


def declared(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags of each parameter that is `Annotated[Given, SomeOptions]`.

    A further annotation, "inherited", leaves the defaults out of the help.
    """
    groups: dict[str, list[Flag]] = {}
    flat: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command, eval_str=True).parameters.items():
        parameter = parameter.replace(kind=parameter.KEYWORD_ONLY)
        kind, *inherited = getattr(parameter.annotation, "__metadata__", [None])
        if not (isinstance(kind, type) and issubclass(kind, Options)):
            flat.append(parameter)
            continue
        groups[name] = list(flags_of(kind))
        for flag in groups[name]:
            shown = {**flag.shown, "show_default": False} if inherited else flag.shown
            hint = Annotated[flag.type | None, typer.Option(*flag.spellings, **shown)]  # type: ignore[name-defined]
            flat.append(parameter.replace(name=flag.key, default=None, annotation=hint))

    @wraps(command)
    def wrapper(**parsed: Any) -> None:
        for name, flags in groups.items():
            parsed[name] = _given({flag.key: parsed.pop(flag.key) for flag in flags}, flags)
        command(**parsed)

    wrapper.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return wrapper


def flags_of(kind: Any) -> Iterator[Flag]:
    for field, (name, said) in zip(fields(kind), declarations(kind).items(), strict=True):
        hints = alternatives(kind, name)
        origins = [get_origin(hint) or hint for hint in hints]
        spellings = (f"--{name.replace('_', '-')}",) if said.flags is None else said.flags
        shown: dict[str, Any] = {"rich_help_panel": said.group, "show_default": False}
        own = shown | {"help": said.help, "metavar": said.metavar}
        if not isinstance(field.default, bool | tuple | None):
            own["show_default"] = str(field.default)
        if not spellings:
            pass
        elif bool in origins:
            yield Flag(name, spellings, bool, bool, own)
        elif Sequence in origins:
            yield Flag(
                name, spellings, list[str], list, own | {"help": f"{said.help} Can be repeated."}
            )
        elif origins[0] is Literal:
            own["metavar"] = said.metavar or "|".join(get_args(hints[0]))
            yield Flag(name, spellings, str, str, own)
        else:
            yield Flag(name, spellings, str, partial(_parsed, origins[0]), own)
        if Mapping in origins:
            single = spellings[0].removesuffix("s")
            help = f"A {said.weighs}'s own weight. Repeat for every {said.weighs}."
            text = {"help": help, "metavar": f"{said.weighs.upper()}=W"}
            yield Flag(
                name, (single,), list[str], partial(_weights, single, said.weighs), shown | text
            )
        for switch, (value, help) in said.switches.items():
            yield Flag(name, (switch,), bool, partial(_constant, value), shown | {"help": help})


def _given(parsed: Mapping[str, Any], flags: Sequence[Flag]) -> Given:
    used: dict[str, Flag] = {}
    for flag in (flag for flag in flags if parsed[flag.key] is not None):
        if (other := used.setdefault(flag.option, flag)) is not flag:
            raise InputError(f"Give {other.spellings[0]} or {flag.spellings[0]}, but not both.")
    return {name: flag.value(parsed[flag.key]) for name, flag in used.items()}


def _parsed(kind: Callable[[str], Any], text: str) -> Any:
    """The number, or else the text, for the option itself to take or refuse."""
    with suppress(ValueError):
        return kind(text)
    return text


def _weights(flag: str, noun: str, pairs: Sequence[str]) -> dict[str, Any]:
    parts = [pair.rpartition("=") for pair in pairs]
    weights = {name: _parsed(float, weight) for name, _, weight in parts}
    if "" in weights or len(weights) < len(pairs):
        raise InputError(f"{flag} takes each {noun} once, with its weight, as in {flag} a=2.")
    return weights


def _constant(value: Any, _: bool) -> Any:
    return value
