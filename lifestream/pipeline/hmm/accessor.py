"""`Store.hmm`: the hidden-state steps as methods."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from lifestream.core.options import with_keywords
from lifestream.hmm.checks import LEVEL
from lifestream.pipeline.context import Context
from lifestream.pipeline.hmm import checking, fitting, predicting, tagging
from lifestream.pipeline.hmm.files import Files
from lifestream.pipeline.hmm.results import QUANTILES, Checked, Fitted, Forecast, Scored, Tagged
from lifestream.pipeline.options import HMMOptions


class HiddenStates:
    """Hidden Markov models of a store's columns, one for each set of columns that is fitted.

    `column` is a name or a list of names, and may be left out when the store has one such model.
    `sources` are paths, globs, URLs or frames with the store's columns, in order; they are not
    added to the store. With `drop_nonfinite`, their rows with a gap are dropped.
    """

    def __init__(self, context: Context) -> None:
        self._context = context

    @partial(with_keywords, kind=HMMOptions)
    def fit(self, column: str | Sequence[str] | None = None, *, options: HMMOptions) -> Fitted:
        """Learn the regimes of some columns, counting only the rows that are new since last time.

        Rows are taken in the order of their times, or else of their ingestion. A regime that
        continues one of the last fit keeps its name.

        Parameters
        ----------
        column : str, list of str or None
            The features to model. By default those of the store's only model, or else all.
        {options}

        Returns
        -------
        Fitted
        """
        return fitting.fit(self._context, column, options)

    def tag(
        self,
        column: str | Sequence[str] | None = None,
        *,
        overwrite: bool = False,
        viterbi: bool = False,
    ) -> Tagged:
        """Make each row's likeliest regime its state, for `Store.fit` to learn from.

        Shards that this model has tagged are skipped.

        Parameters
        ----------
        overwrite
            Also tag the shards that were ingested with states, which otherwise keep them.
        viterbi
            Tag by the likeliest path as a whole, which switches less often.

        Returns
        -------
        Tagged
        """
        return tagging.tag(self._context, column, overwrite, viterbi)

    def forecast(
        self,
        *sources: Any,
        column: str | Sequence[str] | None = None,
        steps: int = 1,
        sequence: str | None = None,
        drop_nonfinite: bool = False,
    ) -> Forecast:
        """Predict the steps after the last row of the sources, or of the store.

        Parameters
        ----------
        steps
            How many, up to 100,000.
        sequence
            Which of several sequences to continue. By default, the one that ends last.

        Returns
        -------
        Forecast
        """
        files = Files(sources, drop_nonfinite)
        return predicting.forecast(self._context, column, files, steps, sequence)

    def score(
        self,
        *sources: Any,
        column: str | Sequence[str] | None = None,
        to: str | os.PathLike[str] | None = None,
        quantiles: Sequence[float] = QUANTILES,
        drop_nonfinite: bool = False,
    ) -> Scored:
        """Score the one-step predictions of the sources' rows, or of the store's.

        Parameters
        ----------
        to
            A .parquet or .csv file, for each row's prediction and regime.
        quantiles
            The levels, between 0 and 1, of the quantiles in that file.

        Returns
        -------
        Scored
        """
        files, output = Files(sources, drop_nonfinite), None if to is None else os.fspath(to)
        return predicting.score(self._context, column, files, output, quantiles)

    def check(
        self,
        *sources: Any,
        column: str | Sequence[str] | None = None,
        level: float = LEVEL,
        drop_nonfinite: bool = False,
    ) -> Checked:
        """Judge the sources, or the rows ingested since the fit, against those learned from.

        Parameters
        ----------
        level
            The chance of a false alarm that each of the two tests aims for, from 0.005 to 0.5.

        Returns
        -------
        Checked
        """
        return checking.check(self._context, column, Files(sources, drop_nonfinite), level)
