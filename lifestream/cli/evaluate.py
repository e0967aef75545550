"""`lifestream evaluate`."""

from __future__ import annotations

import math
import shlex
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from lifestream.cli import show
from lifestream.cli.fit import Fitting
from lifestream.cli.options import Computing, JsonOption, StoreArgument, grouped, opened, option

if TYPE_CHECKING:
    from lifestream.evaluation import Evaluation

_MODEL, _ROWS = "The model (by default, as the current one)", "What it learns from"
_SHOWN = 12


@dataclass(frozen=True)
class _Overrides:
    """`Fitting`, except that whatever is not given is left to the current model."""

    k: Annotated[str | None, option("N", "Score this k among the others.", _MODEL, "-k")] = None
    conditional: Annotated[
        bool | None,
        option(
            None,
            "Judge dependence given the target. With no model, it is so if there is a target.",
            _MODEL,
            "--conditional/--unconditional",
        ),
    ] = None
    rank: Annotated[str | None, option("R", "First keep R principal axes, or all.", _MODEL)] = None
    shrinkage: Annotated[str | None, option("X", "From 0 to 1, or auto.", _MODEL)] = None
    priors: Annotated[
        Literal["rows", "uniform"] | None, option(None, "How to weigh the states.", _MODEL)
    ] = None
    prior: Annotated[list[str] | None, option("STATE=W", "One state's weight.", _MODEL)] = None
    method: Annotated[
        Literal["standardised", "paper"] | None, option(None, "As for fit.", _MODEL)
    ] = None
    window: Annotated[int | None, option("N", "Only the N most recent states.", _ROWS)] = None
    half_life: Annotated[float | None, option("N", "As for fit.", _ROWS)] = None

    def arguments(self) -> dict[str, Any]:
        given = {name: value for name, value in asdict(self).items() if value is not None}
        if self.rank is not None and self.rank.isdecimal():
            given["rank"] = int(self.rank)
        named = {{"k": "n_components", "prior": "priors"}.get(name, name) for name in given}
        return {name: v for name, v in Fitting(**given).arguments().items() if name in named}


@grouped
def evaluate(
    store: StoreArgument,
    overrides: _Overrides,
    computing: Computing,
    states: Annotated[
        list[str] | None,
        option(
            "NAMES", "Only these states: a,b,c, or repeat the option.", _ROWS, "--states", "--state"
        ),
    ] = None,
    folds: Annotated[
        int | None,
        option("N", "Groups of states to hold out in turn: 10, or 5 past 100 states.", None),
    ] = None,
    json: JsonOption = False,
) -> None:
    """Find out whether LIFE helps on your data, and which k to keep.

    It holds states out, refits without them, and scores each k on them, beside the raw features,
    PCA and erasing the state means. No model is made or changed.
    """
    from lifestream.pipeline.models.evaluate import evaluate as step
    from lifestream.pipeline.records import row_status

    arguments = overrides.arguments()
    with opened(store, computing) as context:
        if states:
            known = row_status.everything(context.repository.read())
            arguments["states"] = [s for v in states for s in ([v] if v in known else v.split(","))]
        found = step(context, **arguments, folds=folds)
    if json:
        show.as_json(found.to_dict())
    else:
        show_evaluation(found)
        if found.recommended_k:
            show.line(f"\nTo use it: {_fit_command(store, found, arguments)}")
        elif found.verdict == "keep_everything":
            show.line(f"\nTo keep all directions: {_fit_command(store, found, arguments)}")
            show.line("To monitor only those in which states usually agree, leave out -k.")
    show.notes(found.notes)


def show_evaluation(found: Evaluation) -> None:
    from rich.console import Console

    from lifestream.evaluation.results import METHODS, METRICS, format_score

    headline, _, grounds = found.conclusion.partition(". ")
    show.line(f"{headline}.", "bold")
    Console().print(show.plain(grounds), end="\n\n")

    ks, methods = found.life.k, found.to_dict()["methods"]
    marked = found.recommended_k or found.fitted_k
    wanted = {*ks[:: math.ceil(len(ks) / _SHOWN)], *ks[-2:], found.fitted_k, marked}
    methods["life"] = [row for row in methods["life"] if row["k"] in wanted]
    methods["pca"] = [row for row in methods["pca"] if row["k"] == marked]

    def cell(value: float | None, metric: str | None = None) -> str:
        return "" if value is None else f"{format_score(value, metric):>6}"

    metric, rows = found.metric, []
    for method, own in methods.items():
        for row in own:
            task = [cell(row["mean"], metric), cell(row["worst"], metric), row["worst_state"]]
            roles = {found.fitted_k: "as fitted", found.recommended_k: "recommended"}
            role = show.plain(roles.get(row["k"], "") if method == "life" else "", "green")
            rest = cell(row["guess"]), cell(row["variance"]), role
            rows.append([METHODS[method], row["k"], *(task if metric else ()), *rest])
    scores = [f"Mean {METRICS[metric]}", "Worst", "in state"] if metric else []
    show.table(["Method", "k", *scores, "State guessed", "Variance", ""], rows)
    show.line(
        f"{len(found.states):,} states, held out in {found.folds} folds. Chance guesses 50%. "
        "--json gives every k.",
        "dim",
    )


def _fit_command(store: str, found: Evaluation, arguments: dict[str, Any]) -> str:
    """The fit that was scored, less any weights, which are too many to repeat."""
    settings, usual = asdict(found.settings), Fitting().arguments()
    words = ["lifestream", "fit", store, "-k", str(found.recommended_k or found.life.k[-1])]
    words += ["--conditional"] * settings["conditional"]
    for name in ("rank", "shrinkage", "priors", "method", "window", "half_life"):
        value = settings.get(name, arguments.get(name))
        if value != usual[name] and not isinstance(value, dict):
            words += [f"--{name.replace('_', '-')}", str(value)]
    same = isinstance(settings["priors"], dict) or "states" in arguments
    return shlex.join(words) + " (with the same states and weights)" * same
