"""A model's predictor: learned by the same fit, and kept in a folder of the model's record."""

from __future__ import annotations

import re
from functools import partial

import numpy as np

from lifestream.adapt.linear import Linear
from lifestream.adapt.prediction.predictor import Predictor
from lifestream.adapt.prediction.settings import PredictorSettings
from lifestream.core.arrays import Rows
from lifestream.core.features.feature_map import FeatureMap
from lifestream.core.states import States
from lifestream.life.model import Model
from lifestream.pipeline.context import Context
from lifestream.pipeline.records.row_status import Selection
from lifestream.pipeline.records.schema import columns_of, roles_of
from lifestream.pipeline.records.tables import MODELS, PredictorSumsRecord
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.repository import Repository
from lifestream_storage.messages import Message, Option


def predictor_for(
    context: Context,
    catalogue: Catalogue,
    rows: Selection,
    states: States,
    model: Model,
    settings: PredictorSettings,
) -> tuple[Predictor | None, PredictorSumsRecord | None]:
    """The predictor of a model that was just fitted on these rows, if they have a target.

    If shards had to be read, their sums are saved too, for the caller to commit.
    """
    from lifestream.adapt.prediction.examples import all_sampled
    from lifestream.adapt.prediction.learning import NoTargetError
    from lifestream.adapt.prediction.robust import learn_robustly
    from lifestream.pipeline.models.learning_rows import StoredRows, earlier_sums, saved_sums

    if not roles_of(catalogue).target:
        return None, None
    states, columns = model.feature_map.over(states), columns_of(catalogue)
    try:
        if all_sampled(states):
            return learn_robustly(states, model, None, settings, columns).predictor, None
        reader = partial(StoredRows, context, catalogue, model, rows)
        earlier = earlier_sums(context, catalogue, model, rows)
        learned = learn_robustly(states, model, reader, settings, columns, earlier=earlier)
    except NoTargetError:
        return None, None
    if model.barred:  # sums of weighted or projected rows would serve no later fit
        return learned.predictor, None
    return learned.predictor, saved_sums(context.repository, learned.sums, model, rows)


def load_predictor(repository: Repository, catalogue: Catalogue, number: int) -> Predictor | None:
    """A model's predictor. None if it has no target, or was fitted by lifestream 0.1.

    It takes the same features as the model: those of its `feature_map`.
    """
    path = catalogue[MODELS][number].folders.get("predictor")
    return repository.load(path, Predictor) if path else None


def require_predictor(repository: Repository, catalogue: Catalogue, number: int) -> Predictor:
    if predictor := load_predictor(repository, catalogue, number):
        return predictor
    if roles_of(catalogue).target:
        raise InputError(f"Model {number} has no predictor. Fit again, on rows with the target.")
    advice = "There is nothing to predict: ingest into a new store with "
    raise InputError(Message(advice, Option("target"), "."))


def on_columns(rule: Linear, feature_map: FeatureMap) -> Linear:
    """A map of a model's features, as a map of what its `feature_map.front` gives."""
    return rule if (axes := feature_map.folded) is None else Linear(rule.times(axes), rule.bias)


def class_labels(predictor: Predictor) -> Rows:
    """The classes as outputs give them: numbers if all are whole numbers, and otherwise text."""
    names = predictor.task.classes
    whole = all(re.fullmatch("0|-?[1-9][0-9]{0,17}", name) for name in names)
    return np.array(list(map(int, names)) if whole else names, object)
