"""`lifestream fit`."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from lifestream.cli import show
from lifestream.cli.options import Computing, JsonOption, StoreArgument, grouped, opened, option
from lifestream_storage.errors import InputError

if TYPE_CHECKING:
    from lifestream.pipeline.models.versions import StoredModel

_MODEL, _ROWS = "The model", "What it learns from"
_AROUND = 3


@dataclass(frozen=True)
class Fitting:
    """The settings of a fit."""

    k: Annotated[
        str, option("N", "Features to keep. auto keeps the state-independent ones.", _MODEL, "-k")
    ] = "auto"
    conditional: Annotated[
        bool, option(None, "Judge dependence given the target.", _MODEL, "--conditional")
    ] = False
    rank: Annotated[int | None, option("R", "First keep only R principal axes.", _MODEL)] = None
    shrinkage: Annotated[
        str,
        option(
            "X", "Pull states towards the pool, from 0 to 1. 0 turns all regularisers off.", _MODEL
        ),
    ] = "auto"
    priors: Annotated[
        Literal["rows", "uniform"], option(None, "Weigh states by their rows, or equally.", _MODEL)
    ] = "rows"
    prior: Annotated[
        list[str] | None, option("STATE=W", "A state's own weight. Repeat for every state.", _MODEL)
    ] = None
    method: Annotated[
        Literal["standardised", "paper"], option(None, "paper is for comparison only.", _MODEL)
    ] = "standardised"
    window: Annotated[int | None, option("N", "Only the N most recent states.", _ROWS)] = None
    half_life: Annotated[
        float | None, option("N", "Halve a state's weight for every N newer states.", _ROWS)
    ] = None

    def arguments(self) -> dict[str, Any]:
        given = asdict(self)
        given["n_components"] = _number(given.pop("k"), int)
        given["shrinkage"] = _number(self.shrinkage, float)
        if pairs := [pair.rpartition("=") for pair in given.pop("prior") or ()]:
            if not all(name for name, _, _ in pairs):
                raise InputError("--prior takes a state and its weight, as in --prior site_a=2.")
            given["priors"] = {name: _number(weight, float) for name, _, weight in pairs}
        return given


@grouped
def fit(
    store: StoreArgument,
    fitting: Fitting,
    computing: Computing,
    states: Annotated[
        list[str] | None,
        option(
            "NAMES", "Only these states: a,b,c, or repeat the option.", _ROWS, "--states", "--state"
        ),
    ] = None,
    accept: Annotated[
        list[str] | None, option("STATE", "Learn from this state although it drifted.", _ROWS)
    ] = None,
    new_basis: Annotated[
        bool, option(None, "For wide rows, find the prefilter afresh.", _MODEL, "--new-basis")
    ] = False,
    promote: Annotated[bool, typer.Option(help="Make the new model the current one.")] = True,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only predict the memory, disk and work.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """Learn the features that depend least on the state, as a new model version.

    Only rows that have no moments yet are read. Rows that a check found to drift are left out.
    """
    from lifestream.pipeline.models.fit import fit as step
    from lifestream.pipeline.records import row_status

    arguments: dict[str, Any] = dict(fitting.arguments(), accept=accept or (), new_basis=new_basis)
    with opened(store, computing) as context:
        if states:
            known = row_status.everything(context.repository.read())
            arguments["states"] = [s for v in states for s in ([v] if v in known else v.split(","))]
        if dry_run:
            from lifestream.cli.estimate import show_estimate
            from lifestream.pipeline.models.estimate import estimate

            show_estimate(estimate(context, **arguments), json)
            return
        model = step(context, **arguments, promote=promote)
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
    show.line(
        f"Dependence on the state: {model.dependence:.6g} nats in all, {kept:.3g} in those kept."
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


def _number(text: str, kind: type) -> Any:
    """The number, or the text for `Settings` to accept or refuse."""
    try:
        return kind(text)
    except ValueError:
        return text
