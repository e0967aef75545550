"""`lifestream fit`."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING, Annotated

import typer
from rich import filesize

from lifestream.cli import show
from lifestream.cli.declared import Given
from lifestream.cli.options import (
    Computing,
    JsonOption,
    StoreArgument,
    opened,
    with_states_split,
)
from lifestream.core.wording import counted, listed
from lifestream.pipeline.options import FitRequest

if TYPE_CHECKING:
    from lifestream.adaptation.predicting.predictor import Predictor
    from lifestream.pipeline.models.estimate import Estimate
    from lifestream.pipeline.models.results import StoredModel

_WORST = 5


def fit(
    store: StoreArgument,
    options: Annotated[Given, FitRequest],
    computing: Computing,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only predict the memory, disk and work.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Learn a new model version, which `predict`, `align`, `transform` and `check` then use.

    It holds the features that depend least on the state, and a predictor if there is a target.
    Only rows that have no moments yet are read. Rows that a check found to drift are left out.
    """
    from lifestream.pipeline.models.fit import fit as step

    with opened(store, computing) as context:
        arguments = with_states_split(context, options)
        if dry_run:
            from lifestream.pipeline.models.estimate import estimate

            _show_estimate(estimate(context, **arguments), json)
            return
        model = step(context, **arguments)
    if json:
        show.as_json(model.to_dict())
    else:
        show_model(model)
        show.steps(_next_steps(shlex.quote(store), model.expected is not None))
    show.notes(model.notes)


def show_model(model: StoredModel) -> None:
    show.line(
        f"Model {model.number} learned from {model.rows:,} rows in {model.n_states:,} states.",
        "bold",
    )
    if model._predictor:
        _show_predictor(model._predictor)
    show.line("\nThe features, for `transform` and `check`", "bold")
    show.line(f"The model keeps {model.k:,} of {counted(len(model.eigenvalues), 'direction')}.")
    for sentence in model._brief:
        show.line(sentence)


def _show_predictor(predictor: Predictor) -> None:
    classes = predictor.task.classes
    among = f", among {len(classes):,} classes: {listed(classes, 5)}" if classes else ""
    show.line(f"\nThe predictor{among}", "bold")
    show.line(predictor.summary())
    unadapted = {"Not adapted": predictor.unadapted} if predictor.adapts else {}
    ways = {"Predictor": predictor.expected, **unadapted, "Plain model": predictor.plain}
    scores = predictor.expected.scores
    rows = [
        (name, *(f"{way.scores[name]:.3f}" if name in way.scores else "" for way in ways.values()))
        for name in sorted(scores, key=lambda name: scores[name])[:_WORST]
    ]
    if rows:
        first = "Held-out state" if len(rows) == len(scores) else "Worst held-out states"
        show.table([first, *ways], rows)


def _show_estimate(estimate: Estimate, json: bool) -> None:
    if json:
        show.as_json(estimate.to_dict())
        return
    rows = [
        ("States", f"{estimate.states:,}"),
        ("Rows without moments", f"{estimate.new_rows:,}, in {estimate.tasks:,} tasks"),
        ("To read, at most", filesize.decimal(estimate.read)),
        ("To write", filesize.decimal(estimate.written)),
        ("Arithmetic", f"{estimate.operations / 1e9:,.1f} billion operations"),
        ("Memory of one process", filesize.decimal(estimate.memory)),
    ]
    show.table(["This fit would take", ""], rows)


def _next_steps(store: str, predicts: bool) -> dict[str, str]:
    steps = {"Predict": f"lifestream predict {store} FILE -o OUT"} if predicts else {}
    return steps | {
        "Remove the batch effect": f"lifestream align {store} FILE -o OUT",
        "Write the features": f"lifestream transform {store} FILE -o OUT",
        "Check new rows": f"lifestream ingest {store} FILE && lifestream check {store}",
    }
