"""Arguments and options that several commands share."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, fields, is_dataclass
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_type_hints

import typer

from lifestream.cli import show

if TYPE_CHECKING:
    from lifestream.compute.runner import Compute
    from lifestream.pipeline.context import Context

StoreArgument = Annotated[
    str, typer.Argument(metavar="STORE", help="The store: a folder, or an s3:// URL.")
]
FilesArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="FILE...", help="Parquet, CSV, TSV, NPY, NPZ or Zarr; also folders, globs and URLs."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
ModelOption = Annotated[
    int | None, typer.Option(metavar="N", help="A model version. By default, the current one.")
]


def option(metavar: str | None, help: str, panel: str | None, *names: str, **more: Any) -> Any:
    return typer.Option(*names, metavar=metavar, help=help, rich_help_panel=panel, **more)


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Turn each parameter that is a dataclass into one option for each of its fields."""
    groups: dict[str, Any] = {}
    flat: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command, eval_str=True).parameters.items():
        if isinstance(kind := parameter.annotation, type) and is_dataclass(kind):
            groups[name], hints = kind, get_type_hints(kind, include_extras=True)
            flat += [
                inspect.Parameter(
                    f.name, parameter.KEYWORD_ONLY, default=f.default, annotation=hints[f.name]
                )
                for f in fields(kind)
            ]
        else:
            flat.append(parameter.replace(kind=parameter.KEYWORD_ONLY))

    @wraps(command)
    def wrapper(**given: Any) -> None:
        for name, kind in groups.items():
            given[name] = kind(**{f.name: given.pop(f.name) for f in fields(kind)})
        command(**given)

    wrapper.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in flat}
    return wrapper


_COMPUTING = "Computing"


@dataclass(frozen=True)
class Resources:
    scheduler: Annotated[
        str | None,
        option(
            "ADDRESS",
            "Compute on a Dask cluster: its scheduler's address, or a .toml that describes it.",
            _COMPUTING,
        ),
    ] = None
    workers: Annotated[
        int | None, option("N", "Threads on this machine. By default, one per core.", _COMPUTING)
    ] = None
    memory: Annotated[
        str | None, option("SIZE", "The most that one process may use, such as 2GB.", _COMPUTING)
    ] = None


@dataclass(frozen=True)
class Computing(Resources):
    """For commands that may form moments."""

    precision: Annotated[
        Literal["auto", "float32", "float64"],
        option(None, "Of the products. auto takes float32 only where it is safe.", "Precision"),
    ] = "auto"


@contextmanager
def opened(store: str, computing: Resources | None = None) -> Iterator[Context]:
    from lifestream.pipeline.context import Context
    from lifestream_storage.format.repository import Repository

    how, repository = computing or Computing(), Repository(store)
    with started(how) as compute:
        yield Context(repository, compute, how.precision if isinstance(how, Computing) else "auto")


def started(how: Resources) -> closing[Compute]:
    from lifestream.compute.runner import Compute

    return closing(Compute(how.scheduler, how.workers, how.memory, show.progress))
