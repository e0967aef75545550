"""Arguments and options that several commands share."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from lifestream.cli import show
from lifestream.cli.declared import Given, declared
from lifestream.core.options import Options
from lifestream.core.options import option as declare
from lifestream.pipeline import options
from lifestream_storage.errors import InputError

if TYPE_CHECKING:
    from lifestream.compute.runner import Compute
    from lifestream.core.summarising.precision import Precision
    from lifestream.pipeline.context import Context

StoreArgument = Annotated[
    str, typer.Argument(metavar="STORE", help="The store: a folder, or an s3:// URL.")
]
FilesArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE",
        help="Parquet, CSV, AnnData, NumPy, Zarr and more; also folders, globs and URLs.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
ModelOption = Annotated[
    int | None, typer.Option(metavar="N", help="A model version. By default, the current one.")
]


def option(metavar: str | None, help: str, panel: str | None, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=panel, **more)


@dataclass(kw_only=True)
class _Where(Options):
    scheduler: str | None = declare(
        None,
        "Compute on a Dask cluster: its scheduler's address, or a .toml that describes it.",
        "ADDRESS",
        "Computing",
    )


@dataclass(kw_only=True)
class _Resources(options.Resources, _Where): ...


@dataclass(kw_only=True)
class _Computing(options.Computing, _Where): ...


Resources = Annotated[Given, _Resources]
Computing = Annotated[Given, _Computing]
"""For commands that may form moments."""


def _plain_flags(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""  # or the help shows "<bool>" beside it
    return parameters


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _plain_flags(super().get_params(ctx))


class Command(TyperCommand):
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
        super().__init__(cls=Group, **how)

    def command(self, *name: Any, **how: Any) -> Callable[[Callable[..., None]], Any]:
        register = super().command(*name, cls=Command, **how)
        return lambda command: register(declared(command))


@contextmanager
def opened(store: str, computing: Given | None = None) -> Iterator[Context]:
    from lifestream.pipeline.context import Context
    from lifestream_storage.format.repository import Repository

    repository = Repository(store)
    with started(computing or {}) as (compute, precision):
        yield Context(repository, compute, precision)


@contextmanager
def started(computing: Given) -> Iterator[tuple[Compute, Precision]]:
    from lifestream.compute.runner import Compute

    how = _Computing(**computing)
    with closing(Compute(how.scheduler, how.workers, how.memory, show.progress)) as compute:
        yield compute, how.precision


def with_states_split(context: Context, given: Given) -> Given:
    """`--states a,b` names two states, unless the store has one of just that name."""
    from lifestream.pipeline.records import row_status

    if "states" not in given:
        return given
    known = row_status.everything(context.repository.read())
    return given | {
        "states": [s for v in given["states"] for s in ([v] if v in known else v.split(","))]
    }
