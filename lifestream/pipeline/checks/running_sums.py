"""What all the rows checked so far would do to the model, kept as running sums.

No single state moves a large model, so advice about a refit must rest on all of them. With the
sums stored, a check reads only the states that have changed.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial, reduce
from operator import add
from typing import Any

from lifestream.core.model import Model
from lifestream.core.states import Summary
from lifestream.monitor.perturbation import Perturbation, TermSum, prior_masses, state_term
from lifestream.pipeline.checks.deployed import Deployed
from lifestream.pipeline.context import Context
from lifestream.pipeline.records import codec
from lifestream.pipeline.records.row_status import Selection
from lifestream_storage.format.catalogue import Change

TABLE = "tallies"


@dataclass(frozen=True, eq=False)
class RunningSums:
    covers: tuple[int, ...]
    """The model, and how many states' shards each sum holds. Only a check adds any."""
    harmless: TermSum | None
    drifted: TermSum | None

    def effects(self, model: Model) -> tuple[Perturbation | None, Perturbation | None]:
        """Of all the rows, and of the harmless ones."""
        calm, drifted = self.harmless, self.drifted
        harmless = calm.effect(model) if calm else None
        if drifted is None:
            return harmless, harmless
        return (calm + drifted if calm else drifted).effect(model), harmless


def tally(context: Context, deployed: Deployed, verdicts: Change) -> tuple[RunningSums, bool]:
    """The sums after these verdicts, and whether they differ from the stored ones."""
    catalogue = deployed.catalogue
    windows = catalogue["windows"]
    before = _checked(deployed, windows)
    after = _checked(deployed, {**windows, **verdicts["windows"]})
    stored = None
    if record := catalogue[TABLE].get("current"):
        stored = codec.load(context.repository, record["folders"]["tallies"], RunningSums)
    if stored is None or stored.covers != _covers(deployed, before):
        stored, before = RunningSums((), None, None), ({}, {})
    if before == after:
        return stored, False
    harmless = _updated(context, deployed, stored.harmless, before[0], after[0])
    drifted = _updated(context, deployed, stored.drifted, before[1], after[1])
    return RunningSums(_covers(deployed, after), harmless, drifted), True


def _checked(deployed: Deployed, windows: Mapping[str, Any]) -> tuple[Selection, Selection]:
    """The harmless rows and the drifted ones, of those that have a term."""
    harmless: Selection = {}
    drifted: Selection = {}
    shards, conditional = deployed.catalogue["shards"], deployed.model.pool.embedder.conditional
    for state, window in windows.items():
        if window["model"] == deployed.number:
            bad = set(window["drifted"])
            for number in window["checked"]:
                if not conditional or shards[str(number)]["labelled"]:
                    (drifted if number in bad else harmless).setdefault(state, []).append(number)
    return harmless, drifted


def _covers(deployed: Deployed, rows: tuple[Selection, Selection]) -> tuple[int, ...]:
    return deployed.number, *(sum(map(len, own.values())) for own in rows)


def _updated(
    context: Context, deployed: Deployed, total: TermSum | None, before: Selection, after: Selection
) -> TermSum | None:
    gone = {state: shards for state, shards in before.items() if after.get(state) != shards}
    # Subtracting is for a state that has grown, whose new term outweighs the rounding of its old.
    grown = all(set(shards) <= set(after.get(state, ())) for state, shards in gone.items())
    if not grown or 2 * len(gone) >= len(after):
        total, before, gone = None, {}, {}
    added = {state: shards for state, shards in after.items() if before.get(state) != shards}
    parts = [total] if total else []
    for sign, selection in (1, added), (-1, gone):
        if selection:
            states = deployed.gather(context, selection)
            masses = {s: sign * m for s, m in prior_masses(deployed.model, states.rows).items()}
            parts += states.total(partial(_term, deployed.model, masses)).values()
    return reduce(add, parts) if parts else None


def _term(
    model: Model, masses: Mapping[str, float], name: str, summary: Summary
) -> dict[str, TermSum]:
    term = state_term(model, summary.moments)
    return {} if term is None else {"sum": TermSum(masses[name], masses[name] * term)}
