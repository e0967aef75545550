"""What an operator does with incidents: list them, dismiss a false alarm, or accept a change."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from lifestream.core.wording import listed
from lifestream.pipeline.checks.incidents import follow, followed
from lifestream.pipeline.checks.refit import refit_request
from lifestream.pipeline.context import Context, Result, retried
from lifestream.pipeline.models.fit import fit_once
from lifestream.pipeline.models.results import StoredModel
from lifestream.pipeline.models.training_rows import choose_rows
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.alarms import INCIDENTS, Ending, Incident
from lifestream.pipeline.records.tables import WINDOWS
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import Catalogue, Change, combine, now


@dataclass(frozen=True)
class Accepted(Result):
    """A change that has become the new normal.

    Attributes
    ----------
    incident : Incident
    model : int
        The version that has learned it: of the store's model, or of the hidden-state model.
    """

    incident: Incident
    model: int


def incidents(context: Context) -> list[Incident]:
    """Every incident so far, oldest first. Those that are open have no `ending`.

    Returns
    -------
    list of Incident
    """
    repository = context.repository
    return list(followed(repository, repository.read())[INCIDENTS].values())


def dismiss(
    context: Context, states: str | Sequence[str] = (), *, incident: int | None = None
) -> dict[str, int]:
    """Call the drifted, novel and undecided rows of these states, or of an incident, harmless.

    No check judges or reports those rows again, and later fits learn them, automatic ones too. The
    history keeps their verdicts, and the states' later rows are checked as usual.

    Parameters
    ----------
    states
        One name, or several.
    incident
        The number of an incident, in place of `states`.

    Returns
    -------
    dict of int
        How many rows of each state were dismissed.
    """
    names = [states] if isinstance(states, str) else list(map(str, states))
    if bool(names) == (incident is not None):
        raise InputError("Name either the states whose alarm was false, or an incident.")
    counts: dict[str, int] = {}

    def decide(catalogue: Catalogue) -> Change:
        if incident is None:
            doubted = {s: sorted(w.doubted) for s, w in catalogue[WINDOWS].items() if w.doubted}
            if unknown := [name for name in names if name not in doubted]:
                others = f"There is for {listed(doubted)}." if doubted else "No state has one."
                raise InputError(f"There is no alarm to dismiss for {listed(unknown)}. {others}")
            rows = {name: doubted[name] for name in names}
            change = _dismissal(catalogue, rows)
        else:
            change = follow(context.repository, catalogue)
            chosen = _chosen(catalogue.after(change), incident)
            rows = _flagged(catalogue, chosen)
            change = combine(change, _dismissal(catalogue, rows), _ending(chosen, "dismissed"))
        counts.update({s: row_status.count_rows(catalogue, s, rows[s]) for s in rows})
        return change

    context.repository.commit(decide)
    return counts


def accept(context: Context, incident: int | None = None) -> Accepted:
    """Take a lasting change as the new normal: end its incident, and learn its rows.

    The new model has the current one's settings and number of features. Of other new rows it
    learns only those that a check found harmless. A hidden-state model is fitted on all rows.

    Parameters
    ----------
    incident
        Its number. By default, the only one that is open.

    Returns
    -------
    Accepted
    """
    repository = context.repository
    chosen = _chosen(followed(repository, repository.read()), incident)

    def decide(catalogue: Catalogue) -> Change:
        change = follow(repository, catalogue)
        latest = catalogue.after(change)[INCIDENTS][chosen.number]
        rows = _flagged(catalogue, latest)
        change = combine(change, _dismissal(catalogue, rows), _ending(latest, "accepted"))
        if not chosen.hidden:  # refuse before anything changes
            learned = choose_rows(
                catalogue.after(change), refit_request(repository, catalogue)
            ).rows
            if row_status.without(rows, learned) == rows:
                raise InputError(
                    f"The model learns only rows with a target, and those of incident "
                    f"{chosen.number} have none. Add their labels, or give the columns a tolerance."
                )
        return change

    ended = repository.commit(decide)[INCIDENTS][chosen.number]
    if chosen.hidden:
        from lifestream.pipeline.hmm.fitting import refit

        return Accepted(ended, refit(context, chosen.series).version)
    return Accepted(ended, _learn(context).number)


@retried
def _learn(context: Context) -> StoredModel:
    request = refit_request(context.repository, context.repository.read())
    return fit_once(context, request, steady=True)


def _chosen(catalogue: Catalogue, number: int | None) -> Incident:
    """The incident that is meant, if it is open or has rows that are still flagged."""
    ongoing = [n for n, one in catalogue[INCIDENTS].items() if not one.ending]
    which = f"Open: {', '.join(map(str, ongoing[-20:]))}." if ongoing else "None is open."
    if number is None and len(ongoing) != 1:
        raise InputError(f"Give the number of an incident. {which}")
    incident = catalogue[INCIDENTS].get(ongoing[0] if number is None else number)
    if incident is None:
        raise InputError(f"There is no incident {number}. {which}")
    if incident.ending and not _flagged(catalogue, incident):
        raise InputError(f"Incident {number} is over: {incident.ending}. {which}")
    return incident


def _flagged(catalogue: Catalogue, incident: Incident) -> row_status.Selection:
    windows = catalogue[WINDOWS]
    rows = {s: windows[s].flagged.intersection(n) for s, n in incident.rows.items() if s in windows}
    return {state: sorted(shards) for state, shards in rows.items() if shards}


def _ending(incident: Incident, ending: Ending) -> Change:
    ended = replace(incident, ending=ending, closed=incident.closed or now())
    return INCIDENTS.put(incident.number, ended)


def _dismissal(catalogue: Catalogue, rows: Mapping[str, Sequence[int]]) -> Change:
    windows = {}
    for state, shards in rows.items():
        window = catalogue[WINDOWS][state]
        windows[state] = replace(
            window,
            drifted=[n for n in window.drifted if n not in shards],
            novel=[n for n in window.novel if n not in shards],
            undecided=[n for n in window.undecided if n not in shards],
            dismissed=sorted({*window.dismissed, *shards}),
        )
    return WINDOWS.put_all(windows)
