"""A model's alignment, worked out from the summaries of the rows that it learned from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from lifestream.adapt.aligning.alignment import Alignment
from lifestream.adapt.aligning.pooling import learn_alignment
from lifestream.adapt.aligning.settings import AlignSettings
from lifestream.adapt.aligning.state_map import StateMap
from lifestream.core.features.feature_map import FeatureMap
from lifestream.core.moments import Moments
from lifestream.core.states import States, Summary, completed
from lifestream.core.summarising.small_groups import small_groups_rounded
from lifestream.core.wording import listed
from lifestream.life.model import Model
from lifestream.pipeline.context import Context
from lifestream.pipeline.models.explain import learning_states
from lifestream.pipeline.models.predictor import load_predictor
from lifestream.pipeline.models.versions import load_model
from lifestream.pipeline.moments.basis import model_basis
from lifestream.pipeline.moments.step import gather
from lifestream.pipeline.outputs.options import PoolOptions
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.schema import columns_of
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.messages import Message, Option

T = TypeVar("T")


@dataclass(frozen=True)
class ModelAlignment:
    alignment: Alignment
    states: States
    """The learning states, or their control rows."""
    model: Model

    @property
    def feature_map(self) -> FeatureMap:
        return self.model.feature_map

    @classmethod
    def of(cls, context: Context, number: int, options: PoolOptions) -> ModelAlignment:
        catalogue, settings = context.repository.read(), AlignSettings.of(options)
        columns = columns_of(catalogue)
        model = load_model(context.repository, catalogue, number)
        if unknown := [name for name in options.covariates if name not in columns]:
            problem = f" must be among the store's features, and {listed(unknown)} is not."
            raise InputError(Message(Option("covariates"), problem))
        model.feature_map.require_linear("Aligning")
        if options.covariates and not model.feature_map.by_column:
            raise InputError(Message(Option("covariates"), " cannot be kept in rows this wide."))
        learned = model.compared(small_groups_rounded(learning_states(context, catalogue, number)))
        states = _controls(learned, options.control)
        if options.control is not None:
            settings = replace(settings, mix="same")
        preserved = [i for i, c in enumerate(model.columns(columns)) if c in options.covariates]
        predictor = load_predictor(context.repository, catalogue, number)
        return cls(learn_alignment(states, settings, preserved, predictor), states, model)


def stored_map(context: Context, number: int, state: str, options: PoolOptions) -> StateMap:
    """The map of any state in the store, of the model's features."""
    pool, catalogue = ModelAlignment.of(context, number, options), context.repository.read()
    if state in pool.states.rows:
        return pool.states.only([state]).total(partial(_learned_map, pool.alignment), samples=True)[
            state
        ]
    later = _controls(completed(one_state(context, catalogue, number, state)), options.control)
    return later.total(partial(_later_map, pool.alignment), samples=True)[state]


def one_state(context: Context, catalogue: Catalogue, number: int, state: str) -> States:
    """All the rows that the store has of a state, as a model's features."""
    if state not in (rows := row_status.everything(catalogue)):
        raise InputError(f"There is no state {state!r}, only {listed(sorted(rows))}.")
    model, basis = load_model(context.repository, catalogue, number), model_basis(catalogue, number)
    raw = gather(context, catalogue, {state: rows[state]}, basis, bounds=model.bounds)
    return model.feature_map.over(raw)


def _learned_map(alignment: Alignment, name: str, summary: Summary) -> dict[str, StateMap]:
    return {name: alignment.map(summary, name)}


def _later_map(alignment: Alignment, name: str, summary: Summary) -> dict[str, StateMap]:
    return {name: alignment.map(summary)}


def _controls(states: States, control: str | None) -> States:
    if control is None:
        return states
    counts = states.total(partial(_count, control))
    if lacking := sorted(name for name, count in counts.items() if not count):
        problem = f": there are no rows of that class in {listed(lacking)}."
        raise InputError(Message(Option("control", control), problem))
    return _Controls(states, control, dict(sorted(counts.items())))


@dataclass(frozen=True)
class _Controls:
    """The rows of one class in each state."""

    states: States
    control: str
    rows: Mapping[str, int]

    def total(self, term: Callable[[str, Summary], T], *, samples: bool = False) -> T:
        return self.states.total(partial(_of_controls, self.control, term), samples=True)

    def only(self, names: Iterable[str]) -> _Controls:
        rows = {name: self.rows[name] for name in sorted(names)}
        return _Controls(self.states.only(rows), self.control, rows)


def _count(control: str, name: str, summary: Summary) -> dict[str, int]:
    counts = dict(zip(summary.moments.classes, summary.moments.counts, strict=False))
    return {name: round(counts.get(control, 0))}


def _of_controls(control: str, term: Callable[[str, Summary], T], name: str, summary: Summary) -> T:
    """Moments have the class's mean, but only all classes' covariance. The sample has its own."""
    moments, sample = summary.moments, summary.sample
    cell = [moments.classes.index(control)]
    covariance = moments.scatter / moments.count
    if sample and len(rows := sample.features[sample.labels == control]) > 2:
        covariance = np.atleast_2d(np.cov(rows.T, bias=True))
    count = moments.counts[cell]
    return term(name, Summary(Moments(count, moments.means[cell], covariance * count)))
