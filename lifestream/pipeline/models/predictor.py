"""A model's predictor: learned by the same fit, and kept in a folder of the model's record."""

from __future__ import annotations

import re

import numpy as np

from lifestream.adapt.linear import Linear
from lifestream.adapt.predicting.predictor import Predictor
from lifestream.core.arrays import Rows
from lifestream.core.features.feature_map import FeatureMap
from lifestream.core.states import States
from lifestream.life.model import Model
from lifestream.pipeline.records.schema import roles_of
from lifestream.pipeline.records.tables import MODELS
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.repository import Repository
from lifestream_storage.messages import Message, Option


def predictor_for(catalogue: Catalogue, states: States, model: Model) -> Predictor | None:
    """The predictor of a model that was just fitted on these states, if they have a target."""
    from lifestream.adapt.predicting.search import NoTargetError, learn_predictor

    if not roles_of(catalogue).target:
        return None
    try:
        return learn_predictor(model.feature_map.over(states), model)
    except NoTargetError:
        return None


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
