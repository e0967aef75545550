"""What all the rows checked so far would do to the model, kept as running sums.

No single state moves a large model, so advice about a refit must rest on all of them. With the
sums stored, a check reads only the states that have changed.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial, reduce
from operator import add

from lifestream.core.states import Summary
from lifestream.life.model import Model
from lifestream.life.ratio import state_term
from lifestream.monitor.perturbation import Perturbation, TermSum, prior_masses
from lifestream.pipeline.checks.calibrated import CalibratedModel
from lifestream.pipeline.context import Context
from lifestream.pipeline.records.row_status import Selection
from lifestream.pipeline.records.tables import RUNNING_SUMS, WINDOWS, Window
from lifestream_storage.format.shards import SHARDS


@dataclass(frozen=True, eq=False)
class RunningSums:
    covers: tuple[int, ...]
    """The model's number, and how many shards each sum covers: enough to tell outdated sums."""
    harmless: TermSum | None
    drifted: TermSum | None

    def effects(self, model: Model) -> tuple[Perturbation | None, Perturbation | None]:
        """What all the rows would do to the model, and what the harmless ones alone would."""
        calm, drifted = self.harmless, self.drifted
        harmless = calm.effect(model) if calm else None
        if drifted is None:
            return harmless, harmless
        return (calm + drifted if calm else drifted).effect(model), harmless


def sums_after(
    context: Context, current: CalibratedModel, verdicts: Mapping[str, Window]
) -> tuple[RunningSums, bool]:
    """The sums after these verdicts, and whether they differ from the stored ones."""
    catalogue = current.catalogue
    windows = catalogue[WINDOWS]
    before = _checked(current, windows)
    after = _checked(current, {**windows, **verdicts})
    stored = None
    if record := catalogue[RUNNING_SUMS]:
        stored = context.repository.load(record.folders["tallies"], RunningSums)
    if stored is None or stored.covers != _covers(current, before):
        stored, before = RunningSums((), None, None), ({}, {})
    if before == after:
        return stored, False
    harmless = _updated(context, current, stored.harmless, before[0], after[0])
    drifted = _updated(context, current, stored.drifted, before[1], after[1])
    return RunningSums(_covers(current, after), harmless, drifted), True


def _checked(
    current: CalibratedModel, windows: Mapping[str, Window]
) -> tuple[Selection, Selection]:
    """The harmless rows and the others, of those that have a term."""
    harmless: Selection = {}
    drifted: Selection = {}
    shards, conditional = current.catalogue[SHARDS], current.model.pool.embedder.conditional
    for state, window in windows.items():
        if window.model == current.number:
            bad = window.doubted
            for number in window.checked:
                if not conditional or shards[number].is_labelled(state):
                    (drifted if number in bad else harmless).setdefault(state, []).append(number)
    return harmless, drifted


def _covers(current: CalibratedModel, rows: tuple[Selection, Selection]) -> tuple[int, ...]:
    return current.number, *(sum(map(len, part.values())) for part in rows)


def _updated(
    context: Context,
    current: CalibratedModel,
    total: TermSum | None,
    before: Selection,
    after: Selection,
) -> TermSum | None:
    gone = {state: shards for state, shards in before.items() if after.get(state) != shards}
    # An old term is subtracted only if its state has grown, so that the rounding stays small.
    grown = all(set(shards) <= set(after.get(state, ())) for state, shards in gone.items())
    if not grown or 2 * len(gone) >= len(after):
        total, before, gone = None, {}, {}
    added = {state: shards for state, shards in after.items() if before.get(state) != shards}
    parts = [total] if total else []
    for sign, selection in (1, added), (-1, gone):
        if selection:
            states = current.model.compared(current.gather(context, selection))
            masses = {s: sign * m for s, m in prior_masses(current.model, states.rows).items()}
            parts += states.total(partial(_term, current.model, masses)).values()
    return reduce(add, parts) if parts else None


def _term(
    model: Model, masses: Mapping[str, float], name: str, summary: Summary
) -> dict[str, TermSum]:
    term = state_term(model, summary.moments)
    return {} if term is None else {"sum": TermSum(masses[name], masses[name] * term)}
