"""A model's predictor: learned by the same fit, and kept in a folder of the model's record."""

from __future__ import annotations

from lifestream.adaptation.predictor import Predictor
from lifestream.core.model import Model
from lifestream.core.states import States
from lifestream.pipeline.records.schema import roles_of
from lifestream.pipeline.records.tables import MODELS
from lifestream_storage.format.catalogue import Catalogue
from lifestream_storage.format.repository import Repository


def predictor_for(catalogue: Catalogue, states: States, model: Model) -> Predictor | None:
    """The predictor of a model that was just fitted on these states, if they have a target."""
    from lifestream.adaptation.search import NoTargetError, learn_predictor

    try:
        return learn_predictor(states, model) if roles_of(catalogue).target else None
    except NoTargetError:
        return None


def load_predictor(repository: Repository, catalogue: Catalogue, number: int) -> Predictor | None:
    """None if the model has no target, or is older than predictors are.

    It takes the same features as the model: the columns, or those after its `prefilter`.
    """
    path = catalogue[MODELS][number].folders.get("predictor")
    return repository.load(path, Predictor) if path else None
