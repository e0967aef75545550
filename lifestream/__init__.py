"""Predict in a new site, remove a batch effect, and watch a stream, on data of any length."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lifestream import released

if TYPE_CHECKING:
    from lifestream.core.errors import DataError, LifestreamWarning
    from lifestream.estimators.align import Align
    from lifestream.estimators.evaluation import evaluate
    from lifestream.estimators.hmm import NonparametricHMM
    from lifestream.estimators.life import LIFE
    from lifestream.estimators.predictors import LIFEClassifier, LIFERegressor
    from lifestream.store import Store
    from lifestream_storage.errors import DamagedStoreError, InputError, StoreError

__all__ = [
    "LIFE",
    "Align",
    "DamagedStoreError",
    "DataError",
    "InputError",
    "LIFEClassifier",
    "LIFERegressor",
    "LifestreamWarning",
    "NonparametricHMM",
    "Store",
    "StoreError",
    "evaluate",
]

# Imported on first use, so that the command line starts without scikit-learn or Dask.
_HOMES = {
    "LIFE": "lifestream.estimators.life",
    "Align": "lifestream.estimators.align",
    "LIFEClassifier": "lifestream.estimators.predictors",
    "LIFERegressor": "lifestream.estimators.predictors",
    "DamagedStoreError": "lifestream_storage.errors",
    "DataError": "lifestream.core.errors",
    "InputError": "lifestream_storage.errors",
    "LifestreamWarning": "lifestream.core.errors",
    "NonparametricHMM": "lifestream.estimators.hmm",
    "Store": "lifestream.store",
    "StoreError": "lifestream_storage.errors",
    "evaluate": "lifestream.estimators.evaluation",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'lifestream' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)


released.install()
