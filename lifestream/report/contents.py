"""All that a report shows, read from one catalogue. What cannot be had becomes a remark."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from lifestream.core.errors import DataError
from lifestream.evaluation import Evaluation, Explanation, explain_model
from lifestream.pipeline.context import Context
from lifestream.pipeline.models.evaluate import recent_evaluation
from lifestream.pipeline.models.explain import learning_states
from lifestream.pipeline.models.results import StoredModel
from lifestream.pipeline.models.versions import describe, load_model
from lifestream.pipeline.moments.prefilter import WIDE
from lifestream.pipeline.moments.stored import in_memory_if_small
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.tables import HMM_MODELS
from lifestream.pipeline.status import Status, status_at
from lifestream.report.charts import checks as check_charts
from lifestream.report.charts import model as model_charts
from lifestream.report.charts import scores as score_charts
from lifestream.report.checks import Recent, recent_checks
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.messages import Message, Option

if TYPE_CHECKING:
    from lifestream.report.hmm import Hidden

MOST_HIDDEN = 12


@dataclass
class Contents:
    status: Status
    checks: Recent
    model: StoredModel | None = None
    explanation: Explanation | None = None
    evaluation: Evaluation | None = None
    hidden: list[Hidden] = field(default_factory=list)
    charts: dict[str, Any] = field(default_factory=dict)
    missing: dict[str, str] = field(default_factory=dict)
    """By section, why it cannot be shown."""

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        try:
            yield
        except (DataError, InputError) as error:
            self.missing[name] = str(error)


def collect(context: Context, evaluate: bool) -> Contents:
    repository = context.repository
    catalogue = repository.read()
    found = Contents(
        status_at(repository.location, catalogue), recent_checks(repository, catalogue)
    )
    number = row_status.current_model(catalogue)
    if number:
        _add_model(found, context, catalogue, number)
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
            found.charts["checks"] = check_charts.checks(found.checks.entries)
    if catalogue[HMM_MODELS]:
        _add_hidden(found, context, catalogue)
    return found


def _add_model(found: Contents, context: Context, catalogue: Catalogue, number: int) -> None:
    model = load_model(context.repository, catalogue, number)
    found.model = describe(context.repository, catalogue, number, model)
    found.charts["spectrum"] = model_charts.spectrum(model)
    with found.section("states"):
        states = in_memory_if_small(learning_states(context, catalogue, number))
        found.explanation = explain_model(model, states, found.model.columns, 5)
        if found.explanation.directions:
            found.charts["blame"] = model_charts.blame(found.explanation)
        found.charts["states"] = model_charts.landscape(
            model, model.intake.over(states), found.explanation
        )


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
