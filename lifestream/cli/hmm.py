"""`lifestream hmm`: fit, tag, forecast, score and check."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lifestream.cli import show
from lifestream.cli.declared import Given
from lifestream.cli.options import JsonOption, Resources, StoreArgument, opened, option
from lifestream.cli.parser import App
from lifestream.core.wording import counted
from lifestream.pipeline.options import HMMOptions

if TYPE_CHECKING:
    from lifestream.hmm.profile import Scores
    from lifestream.pipeline.hmm.accessor import HiddenStates
    from lifestream.pipeline.hmm.results import Anomaly, Checked, Fitted, Scored, Tagged

_VERDICTS = {
    "ok": ("the rows behave as those that were learned from.", "bold green"),
    "anomaly": ("some stretches are unlike any that were learned from.", "bold red"),
    "drift": ("the rows follow another law than those that were learned from.", "bold red"),
    "too_few_rows": ("the new rows, or those learned from, are too few to judge.", "bold yellow"),
}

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
        _print(steps.fit(column, **options), json, _show_fitted)


@app.command()
def tag(
    store: StoreArgument,
    computing: Resources,
    column: Column = None,
    overwrite: Annotated[
        bool, option(None, "Also replace the states given at ingest.", "--overwrite")
    ] = False,
    viterbi: Annotated[
        bool, option(None, "Tag by the likeliest path as a whole.", "--viterbi")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Make each row's likeliest regime its state, for `lifestream fit` to learn from."""
    with _steps(store, computing) as steps:
        _print(steps.tag(column, overwrite=overwrite, viterbi=viterbi), json, _show_tagged)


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
    (show.as_json if json else _show_forecast)(result.to_dict(levels or QUANTILES))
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
    _print(result, json, _show_scored)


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
    _print(result, json, _show_checked)
    if result.verdict in ("drift", "anomaly"):
        raise typer.Exit(3)


def _show_fitted(model: Fitted) -> None:
    show.line(
        f"{model.column!r} has {counted(model.n_states, 'hidden state')}, learned from "
        f"{model.rows:,} rows ({model.rows_counted:,} new) in "
        f"{counted(model.sequences, 'sequence')} with {counted(model.gaps, 'gap')}.",
        "bold",
    )
    rows: list[tuple[object, ...]]
    if model.regimes and model.regimes[0].mean is None:
        rows = [
            (r.name, round(r.share, 3), r.duration, "; ".join(map(str, r.traits)))
            for r in model.regimes
        ]
        show.table(["Regime", "Share", "Rows per stay", "What sets it apart"], rows)
    elif model.regimes:
        rows = [
            (r.name, round(r.share, 3), r.mean, *(r.interval or ()), r.duration)
            for r in model.regimes
        ]
        show.table(["Regime", "Share", "Mean", "5%", "95%", "Rows per stay"], rows)
    _scores(model.scores, "learned rows")


def _show_tagged(result: Tagged) -> None:
    if result.confidence is None:
        show.line("Every row is already tagged.")
        return
    show.line(
        f"Tagged {sum(result.rows.values()):,} rows in {counted(len(result.shards), 'shard')} by "
        f"the regime of {result.column!r}. Their mean probability is {result.confidence:.3f}.",
        "bold",
    )
    show.table(["State", "Rows"], list(result.rows.items()))
    show.line("`lifestream fit` now finds the features that depend least on the regime.", "dim")


def _show_forecast(result: Mapping[str, Any]) -> None:
    sequence = f" in sequence {result['sequence']!r}" if result["sequence"] else ""
    show.line(f"The next values of {result['column']!r}{sequence}:", "bold")
    figures = [result["mean"], result["mode"], *result["quantiles"].values()]
    heads = ["Mean", "Mode", *(f"{100 * float(level):g}%" for level in result["quantiles"])]
    steps = list(enumerate(zip(*figures, strict=True), 1))
    if len(result["columns"]) == 1:
        show.table(["Step", *heads], [(step, *row) for step, row in steps])
        return
    rows = [
        (step, *line) for step, row in steps for line in zip(result["columns"], *row, strict=True)
    ]
    show.table(["Step", "Column", *heads], rows)


def _show_scored(result: Scored) -> None:
    _scores(result.scores, f"rows of {result.column!r}")


def _show_checked(result: Checked) -> None:
    meaning, style = _VERDICTS[result.verdict]
    show.line(f"{result.verdict}: {meaning}", style)
    _scores(result.scores, f"rows of {result.column!r}")
    if comparison := result.comparison:
        change, p_value = comparison.perturbation, comparison.p_value
        test = "too few blocks" if p_value is None else f"p = {p_value:.3g}"
        bound = "none" if change.rotation_bound is None else f"{change.rotation_bound:.3g}"
        show.line(
            f"Permutation test: {test}, from {comparison.blocks[1]:,} blocks of "
            f"{comparison.block_rows:,} rows against {comparison.blocks[0]:,}.\n"
            f"Singular values moved by {change.singular_value_shift:.3g} (Weyl's bound: "
            f"{change.norm:.3g}), and subspaces by {change.rotation:.3g} (Wedin's: {bound})."
        )
    if result.verdict != "too_few_rows":
        usual = (
            " Usual scores are {:.3g} to {:.3g}.".format(*result.limits) if result.limits else ""
        )
        show.line(f"{result.anomalous_windows:,} of {result.windows:,} windows are unusual.{usual}")
    if result.anomalies:
        rows = [(_kind(a), a.score, a.row, a.time, a.sequence, a.source) for a in result.anomalies]
        show.table(["Window", "Score", "Last row", "Time", "Sequence", "Source"], rows)


def _kind(anomaly: Anomaly) -> str:
    if anomaly.column is None:
        return f"regimes: {anomaly.figure}" if anomaly.figure else anomaly.kind.replace("_", " ")
    return f"{anomaly.column}: {anomaly.figure}"


def _scores(scores: Scores, what: str) -> None:
    if scores.log_density is None:
        return
    text = f"On {scores.rows:,} {what}, the mean log-density is {scores.log_density:.4g}."
    if scores.mean_absolute_error is not None:
        text += (
            f" One step ahead the mean absolute error is {scores.mean_absolute_error:.4g}; "
            f"repeating the last value gives {scores.persistence_error:.4g}."
        )
    show.line(text)
