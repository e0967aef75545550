"""`lifestream fit`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from lifestream.cli import show
from lifestream.cli.declared import Given
from lifestream.cli.options import (
    Computing,
    JsonOption,
    StoreArgument,
    opened,
    with_states_split,
)
from lifestream.pipeline.options import FitRequest

if TYPE_CHECKING:
    from lifestream.pipeline.models.results import StoredModel

_AROUND = 3


def fit(
    store: StoreArgument,
    options: Annotated[Given, FitRequest],
    computing: Computing,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only predict the memory, disk and work.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Learn the features that depend least on the state, as a new model version.

    Only rows that have no moments yet are read. Rows that a check found to drift are left out.
    """
    from lifestream.pipeline.models.fit import fit as step

    with opened(store, computing) as context:
        arguments = with_states_split(context, options)
        if dry_run:
            from lifestream.cli.estimate import show_estimate
            from lifestream.pipeline.models.estimate import estimate

            show_estimate(estimate(context, **arguments), json)
            return
        model = step(context, **arguments)
    if json:
        show.as_json(model.to_dict())
    else:
        show_model(model)
    show.notes(model.notes)


def show_model(model: StoredModel) -> None:
    values, k = model.eigenvalues, model.k
    kept = model._kept_dependence
    show.line(
        f"Model {model.number} keeps {k:,} of {len(values):,} directions, learned from "
        f"{model.rows:,} rows in {model.n_states:,} states.",
        "bold",
    )
    for sentence in model.summary:
        show.line(sentence)
    if (expected := model.expected) and expected.scores:
        show.line(f"With `lifestream predict` in a new state, expect {expected}.")
    show.line(
        f"\nDependence on the state: {model.dependence:.6g} nats in all, {kept:.3g} in those kept."
    )
    near = [0, *range(k - _AROUND, k + _AROUND), len(values) - 1]
    picked = sorted({i for i in near if 0 <= i < len(values)})
    rows: list[tuple[Any, ...]] = []
    for i, before in zip(picked, [-1, *picked], strict=False):
        if i > before + 1:
            rows.append(("⋮", None, None))
        rows.append(
            (
                i + 1,
                float(values[i]),
                show.plain(*(("kept", "green") if i < k else ("discarded", "dim"))),
            )
        )
    show.table(["Direction", "Eigenvalue", ""], rows)
    show.line(
        f"1 means state-independent; sampling noise alone gives up to {1 + model.noise_floor:.4g}.",
        "dim",
    )
