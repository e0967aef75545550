"""What all the rows checked so far would do to the model, kept as running sums.

No single state moves a large model, so advice about a refit must rest on all of them. With the
sums stored, a check reads only the states that have changed.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from operator import add

from lifestream.core.model import Model
from lifestream.core.states import Summary
from lifestream.monitor.perturbation import Perturbation, Tally, prior_masses, state_term
from lifestream.pipeline import codec
from lifestream.pipeline.check_model import Deployed
from lifestream.pipeline.context import Context
from lifestream.pipeline.standing import Selection
from lifestream_storage.catalogue import Catalogue

TABLE = "tallies"


@dataclass(frozen=True, eq=False)
class Sum:
    rows: dict[str, list[int]] = field(default_factory=dict)
    tally: Tally | None = None


@dataclass(frozen=True, eq=False)
class Tallies:
    model: int
    harmless: Sum
    drifted: Sum

    def shards(self) -> set[int]:
        return {n for own in (self.harmless, self.drifted) for ns in own.rows.values() for n in ns}

    def effects(self, model: Model) -> tuple[Perturbation | None, Perturbation | None]:
        """Of all the rows, and of the harmless ones."""
        calm, drifted = self.harmless.tally, self.drifted.tally
        harmless = calm.effect(model) if calm else None
        if drifted is None:
            return harmless, harmless
        return (calm + drifted if calm else drifted).effect(model), harmless


def tally(
    context: Context, catalogue: Catalogue, deployed: Deployed, unlearned: Selection
) -> tuple[Tallies, bool]:
    """The sums for the verdicts in `catalogue`, and whether they differ from those stored."""
    stored = Tallies(deployed.number, Sum(), Sum())
    if record := catalogue[TABLE].get("current"):
        found = codec.load(context.repository, record["folders"]["tallies"], Tallies)
        stored = found if found.model == deployed.number else stored

    harmless: Selection = {}
    drifted: Selection = {}
    shards, conditional = catalogue["shards"], deployed.model.pool.embedder.conditional
    for state, window in catalogue["windows"].items():
        if window["model"] == deployed.number and state in unlearned:
            bad = set(window["drifted"])
            for number in window["checked"]:
                if not conditional or shards[str(number)]["labelled"]:
                    (drifted if number in bad else harmless).setdefault(state, []).append(number)
    sums = [
        _updated(context, deployed, before, rows)
        for before, rows in ((stored.harmless, harmless), (stored.drifted, drifted))
    ]
    changed = sums != [stored.harmless, stored.drifted]
    return Tallies(deployed.number, *sums), changed


def _updated(context: Context, deployed: Deployed, before: Sum, rows: Selection) -> Sum:
    if before.rows == rows:
        return before
    gone = {state: shards for state, shards in before.rows.items() if rows.get(state) != shards}
    # Subtracting is for a state that has grown, whose new term outweighs the rounding of its old.
    grown = all(set(shards) <= set(rows.get(state, ())) for state, shards in gone.items())
    if not grown or 2 * len(gone) >= len(rows):
        before, gone = Sum(), {}
    added = {state: shards for state, shards in rows.items() if before.rows.get(state) != shards}
    parts = [before.tally] if before.tally else []
    for sign, selection in (1, added), (-1, gone):
        if selection:
            states = deployed.gather(context, selection)
            masses = {s: sign * m for s, m in prior_masses(deployed.model, states.rows).items()}
            parts += states.total(partial(_term, deployed.model, masses)).values()
    return Sum(rows, reduce(add, parts) if parts else None)


def _term(
    model: Model, masses: Mapping[str, float], name: str, summary: Summary
) -> dict[str, Tally]:
    term = state_term(model, summary.moments)
    return {} if term is None else {"sum": Tally(masses[name], masses[name] * term)}
