"""All that a report shows, read from one catalogue. What cannot be had becomes a remark."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from lifestream.adapt.prediction.predictor import Predictor
from lifestream.core.errors import DataError
from lifestream.core.states import States
from lifestream.core.summarising.small_groups import small_groups_rounded
from lifestream.life.evaluation import Evaluation, Explanation, explain_model
from lifestream.pipeline.checks.incidents import followed
from lifestream.pipeline.context import Context
from lifestream.pipeline.models.evaluate import recent_evaluation
from lifestream.pipeline.models.explain import learning_states
from lifestream.pipeline.models.predictor import load_predictor
from lifestream.pipeline.models.results import StoredModel
from lifestream.pipeline.models.versions import describe, load_model
from lifestream.pipeline.moments.basis import WIDE
from lifestream.pipeline.moments.step import gather
from lifestream.pipeline.moments.stored import in_memory_if_small
from lifestream.pipeline.outputs.options import PoolOptions
from lifestream.pipeline.outputs.pool import load_pooled
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.alarms import COLUMNS, INCIDENTS, ColumnSettings, Incident
from lifestream.pipeline.records.tables import HMM_MODELS
from lifestream.pipeline.spelling import as_flag
from lifestream.pipeline.status import Status, status_at
from lifestream.report.alignment import BeforeAndAfter, before_and_after
from lifestream.report.charts import checks as check_charts
from lifestream.report.charts import evidence as evidence_charts
from lifestream.report.charts import model as model_charts
from lifestream.report.charts import scores as score_charts
from lifestream.report.charts import states as state_charts
from lifestream.report.checks import CheckEntry, Recent, recent_checks
from lifestream.report.columns import Column, health_of, shifts_of
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.messages import Message, Option, worded

if TYPE_CHECKING:
    from lifestream.report.hmm import Hidden

MOST_HIDDEN = 12
MOST_COLUMNS = 16


@dataclass
class Contents:
    status: Status
    checks: Recent
    model: StoredModel | None = None
    explanation: Explanation | None = None
    evaluation: Evaluation | None = None
    predictor: Predictor | None = None
    alignment: BeforeAndAfter | None = None
    columns: list[Column] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    """The open ones first, and then the newest."""
    settings: dict[str, ColumnSettings] = field(default_factory=dict)
    hidden: list[Hidden] = field(default_factory=list)
    charts: dict[str, Any] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    """By section, why it cannot be shown."""

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        try:
            yield
        except (DataError, InputError) as error:
            self.missing[name] = worded(str(error), as_flag)


def collect(context: Context, evaluate: bool) -> Contents:
    repository = context.repository
    catalogue = repository.read()
    found = Contents(
        status_at(repository.location, catalogue), recent_checks(repository, catalogue)
    )
    incidents = followed(repository, catalogue)[INCIDENTS].values()
    found.incidents = sorted(incidents, key=lambda one: (bool(one.ending), -one.number))
    found.settings = dict(catalogue[COLUMNS])
    number = row_status.current_model(catalogue)
    if number:
        learned = cache(partial(_learned_states, context, catalogue, number))
        _add_model(found, context, catalogue, number, learned)
        if evaluate:
            with found.section("alignment"):
                _add_alignment(found, context, number, learned)
        learned.cache_clear()
    if evaluate and len(found.status.states) > 1:
        with found.section("scores"):
            if not number and found.status.features > WIDE:
                raise DataError(
                    Message(
                        "The rows are wide. Fit a model with ",
                        Option("rank"),
                        ", and report again.",
                    )
                )
            found.evaluation = recent_evaluation(context, catalogue)
            found.charts["scores"] = score_charts.scores(
                found.evaluation, found.model.k if found.model else None
            )
    if found.checks.entries:
        with found.section("checks"):
            found.charts["checks"] = check_charts.checks(found.checks.entries, perturbations=False)
    if catalogue[HMM_MODELS]:
        _add_hidden(found, context, catalogue)
    return found


def _learned_states(context: Context, catalogue: Catalogue, number: int) -> States:
    return small_groups_rounded(in_memory_if_small(learning_states(context, catalogue, number)))


def _add_model(
    found: Contents,
    context: Context,
    catalogue: Catalogue,
    number: int,
    learned: Callable[[], States],
) -> None:
    model = load_model(context.repository, catalogue, number)
    found.model = describe(context.repository, catalogue, number, model)
    found.charts["spectrum"] = model_charts.spectrum(model)
    columns, shifts = found.model.columns, None
    entries = [entry for entry in found.checks.entries if entry.model == number]
    with found.section("states"):
        states = learned()
        if model.feature_map.by_column:
            encoded = model.feature_map.over(states)
            checked = _last_checked(context, catalogue, entries)
            shifts = shifts_of(model, columns, encoded, checked and model.feature_map.over(checked))
        found.explanation = explain_model(model, states, columns, 5)
        if found.explanation.directions:
            found.charts["blame"] = model_charts.blame(found.explanation)
        found.charts["states"] = model_charts.landscape(model, states, found.explanation)
    shifts = shifts if shifts and shifts.learned else None
    found.columns = health_of(model, columns, entries, shifts)
    if shifts:
        shown = [column.name for column in found.columns[:MOST_COLUMNS]]
        found.charts["columns"] = state_charts.columns(shifts, shown)
    found.predictor = load_predictor(context.repository, catalogue, number)
    if found.predictor:
        with found.section("performance"):
            found.charts["performance"] = state_charts.performance(
                found.predictor, found.checks.entries
            )
    if found.predictor and (evidence := found.predictor.evidence):
        found.charts["errors"] = evidence_charts.errors(evidence, found.predictor.task.classes)
        if evidence.importances is not None and model.feature_map.by_column:
            sources = model.feature_map.sources(columns)
            found.charts["importances"] = evidence_charts.importances(evidence.importances, sources)


def _last_checked(
    context: Context, catalogue: Catalogue, entries: list[CheckEntry]
) -> States | None:
    """The latest window of the states checked last, as far as the store still has its rows."""
    stored = row_status.everything(catalogue)
    windows: dict[str, tuple[int, ...]] = {}
    for entry in reversed(entries):
        shards = [number for number in entry.shards if number in stored.get(entry.state, ())]
        if shards and entry.state not in windows and len(windows) < state_charts.MOST_STATES // 2:
            windows[entry.state] = tuple(shards)
    return gather(context, catalogue, windows, None) if windows else None


def _add_alignment(
    found: Contents, context: Context, number: int, learned: Callable[[], States]
) -> None:
    pooled = load_pooled(context, number, PoolOptions())
    design = pooled.alignment.design
    states = design.feature_map.over(learned())
    found.alignment = before_and_after(pooled, states, design.feature_map.names(design.columns))
    found.charts["alignment"] = state_charts.alignment(found.alignment)


def _add_hidden(found: Contents, context: Context, catalogue: Catalogue) -> None:
    # These load Numba, which other stores have no use for.
    from lifestream.report.charts.regimes import regimes
    from lifestream.report.hmm import load_hidden

    columns = list(catalogue[HMM_MODELS])
    for i, column in enumerate(columns[:MOST_HIDDEN]):
        found.hidden.append(own := load_hidden(context.repository, catalogue, column))
        found.charts[f"regimes-{i}"] = regimes(own.model, own.recent, own.columns, own.names)
    if len(columns) > MOST_HIDDEN:
        found.missing["hidden"] = (
            f"Only {MOST_HIDDEN} of {len(columns)} modelled columns are shown."
        )
