"""The dismiss step: calling an alarm false, without deleting rows or fitting."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from lifestream.core.wording import listed
from lifestream.pipeline.context import Context
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.tables import WINDOWS, Window
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import Catalogue, Change


def dismiss(context: Context, states: str | Sequence[str]) -> dict[str, int]:
    """Call the drifted, novel and undecided rows of these states harmless.

    No check judges or reports those rows again, and later fits learn them, automatic ones too. The
    history keeps their verdicts, and the states' later rows are checked as usual.

    Parameters
    ----------
    states
        One name, or several.

    Returns
    -------
    dict of int
        How many rows of each state were dismissed.
    """
    names = [states] if isinstance(states, str) else list(map(str, states))
    rows: dict[str, int] = {}

    def decide(catalogue: Catalogue) -> Change:
        open_ = {state: w for state, w in catalogue[WINDOWS].items() if w.doubted}
        if unknown := [name for name in names if name not in open_]:
            others = f"There is for {listed(open_)}." if open_ else "No state has one."
            raise InputError(f"There is no alarm to dismiss for {listed(unknown)}. {others}")
        rows.update({s: row_status.count_rows(catalogue, s, open_[s].doubted) for s in names})
        return WINDOWS.put_all({name: _dismissed(open_[name]) for name in names})

    context.repository.commit(decide)
    return rows


def _dismissed(window: Window) -> Window:
    dismissed = sorted(window.doubted.union(window.dismissed))
    return replace(window, drifted=[], novel=[], undecided=[], dismissed=dismissed)
