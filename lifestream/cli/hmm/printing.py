"""The results of `lifestream hmm`, for people to read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lifestream.cli import show
from lifestream.core.wording import counted

if TYPE_CHECKING:
    from lifestream.hmm.checks.profile import Scores
    from lifestream.pipeline.hmm.results import Anomaly, Checked, Fitted, Scored, Tagged

_VERDICTS = {
    "ok": ("the rows behave as those that were learned from.", "bold green"),
    "anomaly": ("some stretches are unlike any that were learned from.", "bold red"),
    "drift": ("the rows follow another law than those that were learned from.", "bold red"),
    "too_few_rows": ("the new rows, or those learned from, are too few to judge.", "bold yellow"),
}


def fitted(model: Fitted) -> None:
    show.line(
        f"{model.column!r} has {counted(model.n_states, 'hidden state')}, learned from "
        f"{model.rows:,} rows ({model.rows_counted:,} new) in "
        f"{counted(model.sequences, 'sequence')} with {counted(model.gaps, 'gap')}.",
        "bold",
    )
    rows: list[tuple[object, ...]]
    if len(model.columns) > 1:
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


def tagged(result: Tagged) -> None:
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


def forecast(result: Mapping[str, Any]) -> None:
    sequence = f" in sequence {result['sequence']!r}" if result["sequence"] else ""
    show.line(f"The next values of {result['column']!r}{sequence}:", "bold")
    figures = [result["mean"], result["mode"], *result["quantiles"].values()]
    heads = ["Mean", "Mode", *(f"{100 * float(level):g}%" for level in result["quantiles"])]
    steps = list(enumerate(zip(*figures, strict=True), 1))
    if len(result["columns"]) == 1:
        show.table(["Step", *heads], [(step, *row) for step, row in steps])
        return
    rows = [
        (step, *own) for step, row in steps for own in zip(result["columns"], *row, strict=True)
    ]
    show.table(["Step", "Column", *heads], rows)


def scored(result: Scored) -> None:
    _scores(result.scores, f"rows of {result.column!r}")


def checked(result: Checked) -> None:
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
        return anomaly.kind.replace("_", " ")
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
