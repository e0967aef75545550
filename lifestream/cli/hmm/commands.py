"""`lifestream hmm`: fit, tag, forecast, score and check."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lifestream.cli import show
from lifestream.cli.declared import Given
from lifestream.cli.hmm import printing
from lifestream.cli.options import JsonOption, Resources, StoreArgument, opened, option
from lifestream.cli.parser import App
from lifestream.pipeline.options import HMMOptions

if TYPE_CHECKING:
    from lifestream.pipeline.hmm.accessor import HiddenStates

app = App(
    name="hmm",
    no_args_is_help=True,
    help="Find the hidden regimes of a series; tag rows by them, forecast, and check for drift.",
)


Column = Annotated[
    list[str] | None,
    option("NAME", "A feature of the model; can be repeated. Not needed with one model."),
]
Sources = Annotated[
    list[str] | None,
    typer.Argument(metavar="FILE", help="Files, in order, in place of the store's rows."),
]
DropOption = Annotated[
    bool, option(None, "Drop the files' rows that lack a value.", "--drop-nonfinite")
]
Quantiles = Annotated[
    list[float] | None,
    option("P", "A level; can be repeated. By default 0.05, 0.5, 0.95.", "--quantile"),
]


@contextmanager
def _steps(store: str, computing: Resources) -> Iterator[HiddenStates]:
    from lifestream.pipeline.hmm.accessor import HiddenStates

    with opened(store, computing) as context:
        yield HiddenStates(context)


def _print(result: Any, json: bool, as_text: Callable[[Any], None]) -> None:
    if json:
        show.as_json(result.to_dict())
    else:
        as_text(result)
    show.notes(result.notes)


@app.command()
def fit(
    store: StoreArgument,
    column: Column = None,
    *,
    options: Annotated[Given, HMMOptions],
    computing: Resources,
    json: JsonOption = False,
) -> None:
    """Learn the regimes of some columns. Only rows that are new since the last fit are counted.

    Without a column it refits the store's only model, or else models all the features together.
    Rows are in the order of the store's time column, or else as they were ingested.
    """
    with _steps(store, computing) as steps:
        _print(steps.fit(column, **options), json, printing.fitted)


@app.command()
def tag(
    store: StoreArgument,
    computing: Resources,
    column: Column = None,
    overwrite: Annotated[
        bool, option(None, "Also replace the states given at ingest.", "--overwrite")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Make each row's likeliest regime its state, for `lifestream fit` to learn from."""
    with _steps(store, computing) as steps:
        _print(steps.tag(column, overwrite=overwrite), json, printing.tagged)


@app.command()
def forecast(
    store: StoreArgument,
    computing: Resources,
    files: Sources = None,
    column: Column = None,
    steps: Annotated[int, option("N", "How many rows ahead.")] = 1,
    levels: Quantiles = None,
    sequence: Annotated[
        str | None, option("NAME", "Which series. By default, the one that ends last.")
    ] = None,
    drop: DropOption = False,
    json: JsonOption = False,
) -> None:
    """Give the mean, mode and quantiles of the values that follow the last row."""
    from lifestream.pipeline.hmm.results import QUANTILES

    with _steps(store, computing) as hidden:
        result = hidden.forecast(
            *files or (), column=column, steps=steps, sequence=sequence, drop_nonfinite=drop
        )
    (show.as_json if json else printing.forecast)(result.to_dict(levels or QUANTILES))
    show.notes(result.notes)


@app.command()
def score(
    store: StoreArgument,
    computing: Resources,
    files: Sources = None,
    column: Column = None,
    output: Annotated[
        str | None,
        option("OUT", "A .parquet or .csv for each row's figures.", "-o", "--output"),
    ] = None,
    levels: Quantiles = None,
    drop: DropOption = False,
    json: JsonOption = False,
) -> None:
    """Say how well each row is predicted from those before it, beside repeating the last value."""
    from lifestream.pipeline.hmm.results import QUANTILES

    with _steps(store, computing) as steps:
        result = steps.score(
            *files or (),
            column=column,
            to=output,
            quantiles=levels or QUANTILES,
            drop_nonfinite=drop,
        )
    _print(result, json, printing.scored)


@app.command()
def check(
    store: StoreArgument,
    computing: Resources,
    files: Sources = None,
    column: Column = None,
    level: Annotated[float, option("P", "Each test's chance of a false alarm.")] = 0.01,
    drop: DropOption = False,
    json: JsonOption = False,
) -> None:
    """Compare the files, or the rows ingested since the fit, with those that were learned from.

    Exits with status 3 on drift or an anomaly.
    """
    with _steps(store, computing) as steps:
        result = steps.check(*files or (), column=column, level=level, drop_nonfinite=drop)
    _print(result, json, printing.checked)
    if result.verdict in ("drift", "anomaly"):
        raise typer.Exit(3)
