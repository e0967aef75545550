"""`Store.hmm`: the hidden-state steps as methods."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

from lifestream.hmm.fitting import Method, Settings, StateCount
from lifestream.hmm.watch import LEVEL
from lifestream.pipeline.context import Context
from lifestream.pipeline.hmm import checking, fitting, predicting, tagging
from lifestream.pipeline.hmm.channel import SequenceSource
from lifestream.pipeline.hmm.files import Files
from lifestream.pipeline.hmm.results import QUANTILES, Checked, Fitted, Forecast, Scored, Tagged


class HiddenStates:
    """Hidden Markov models of a store's columns, one for each column that is fitted.

    `column` may be left out when the store has one such model, or one feature. `sources` are paths,
    globs, URLs or frames with the store's columns, in order; they are not added to the store.
    """

    def __init__(self, context: Context) -> None:
        self._context = context

    def fit(
        self,
        column: str | None = None,
        n_states: StateCount = "auto",
        *,
        method: Method = "polished",
        bandwidth: float | None = None,
        refine: int = 0,
        random_state: int = 0,
        sequence_from: SequenceSource | None = None,
        max_gap: float | None = None,
        recount: bool = False,
    ) -> Fitted:
        """Learn a column's regimes, counting only the rows that are new since the last time.

        Rows are taken in the order of their times, or else of their ingestion.

        Parameters
        ----------
        n_states, method, bandwidth, refine, random_state
            As for `NonparametricHMM`.
        sequence_from : "column", "file" or "state"
            What tells separate series apart: the store's sequence column if it has one, the file,
            or the state given at ingest. Later fits remember it.
        max_gap : float
            The series starts afresh after a longer step in time, in seconds for dates. By default
            it is found from the usual step. Later fits remember it.
        recount : bool
            Place the cells afresh and count every row again, as when the range has grown.
        """
        settings = Settings(n_states, method, bandwidth, refine, random_state)
        given = {"sequence_from": sequence_from, "max_gap": max_gap}
        order = {name: value for name, value in given.items() if value is not None}
        return fitting.fit(self._context, column, settings, order, recount)

    def tag(self, column: str | None = None, *, overwrite: bool = False) -> Tagged:
        """Make each row's likeliest regime its state, for `Store.fit` to learn from.

        Shards that this model has tagged are skipped. Those that were ingested with states keep
        them, unless `overwrite` is set.
        """
        return tagging.tag(self._context, column, overwrite)

    def forecast(
        self,
        *sources: Any,
        column: str | None = None,
        steps: int = 1,
        sequence: str | None = None,
        drop_nonfinite: bool = False,
    ) -> Forecast:
        """Predict the steps after the last row of the sources, or of the store.

        Of several sequences, the one that ends last is taken unless `sequence` names another.
        """
        files = Files(sources, drop_nonfinite)
        return predicting.forecast(self._context, column, files, steps, sequence)

    def score(
        self,
        *sources: Any,
        column: str | None = None,
        to: str | os.PathLike[str] | None = None,
        quantiles: Sequence[float] = QUANTILES,
        drop_nonfinite: bool = False,
    ) -> Scored:
        """Score the one-step predictions of the sources' rows, or of the store's.

        Each row's prediction, with these `quantiles`, and its regime are written `to` a .parquet
        or .csv file if one is named.
        """
        files, output = Files(sources, drop_nonfinite), None if to is None else os.fspath(to)
        return predicting.score(self._context, column, files, output, quantiles)

    def check(
        self,
        *sources: Any,
        column: str | None = None,
        level: float = LEVEL,
        drop_nonfinite: bool = False,
    ) -> Checked:
        """Judge the sources, or the rows ingested since the fit, against those learned from.

        `level` is the chance of a false alarm that each of the two tests aims for.
        """
        return checking.check(self._context, column, Files(sources, drop_nonfinite), level)
