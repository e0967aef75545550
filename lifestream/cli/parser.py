"""Typer's application and commands, as lifestream needs them to parse."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperCommand, TyperGroup

from lifestream.cli.declared import declared
from lifestream_storage.errors import InputError


def _plain_flags(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""  # or the help shows "<bool>" beside it
    return parameters


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _plain_flags(super().get_params(ctx))


class _Command(TyperCommand):
    """An option that takes one value refuses a second, where typer would keep the last."""

    def get_params(self, ctx: Any) -> list[Any]:
        return _plain_flags(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(args=list(args))
        for parameter, count in Counter(given).items():
            if count > 1 and not (parameter.multiple or getattr(parameter, "is_flag", True)):
                raise InputError(f"{parameter.opts[-1]} takes one value, but was given {count}.")
        return super().parse_args(ctx, args)


class App(typer.Typer):
    """Commands that may take declared options."""

    def __init__(self, **how: Any) -> None:
        super().__init__(cls=_Group, **how)

    def command(self, *name: Any, **how: Any) -> Callable[[Callable[..., None]], Any]:
        register = super().command(*name, cls=_Command, **how)
        return lambda command: register(declared(command))
