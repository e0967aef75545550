"""Lets `pickle` find the classes that released pickles name, wherever the code has moved since.

Up to format 2, a pickled estimator held internal objects, each under its module and class name.
`pickle.load` imports those before any of our code sees the data. So a module in `_NAMED` that is
gone is imported as an empty one, and a class that is gone as a `Relic`. All are then turned into
plain documents, and migrated like a store's. The table never changes: pickles now name only the
estimator's class.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_NAMED_IN_LIFESTREAM = {
    "adaptation.aligning.alignment": "Alignment Types",
    "adaptation.aligning.design": "Design",
    "adaptation.aligning.mixture": "Mixture",
    "adaptation.aligning.state_map": "StateMap",
    "adaptation.linear": "Linear",
    "adaptation.matching": "Shape",
    "adaptation.predicting.classes": "ClassModel",
    "adaptation.predicting.heads": "Foreign",
    "adaptation.predicting.predictor": "Choice Gate Predictor Recipe",
    "adaptation.predicting.scores": "Expected Task",
    "adaptation.predicting.watch": "PredictorWatch",
    "core.coding.completion": "GapReference",
    "core.coding.encoding": "Category Encoding",
    "core.embedding": "Embedder",
    "core.gross": "GrossRows GrossValues",
    "core.indicators": "Indicator",
    "core.model": "Decision HeldOutScore Model",
    "core.moments": "Moments",
    "core.pool": "Pool",
    "core.sample": "Sample",
    "core.settings": "Settings",
    "core.states": "Summary",
    "core.subspace": "Null",
    "estimators.align": "Align",
    "estimators.covariates": "Covariates",
    "estimators.hmm": "NonparametricHMM _Learned",
    "estimators.life": "LIFE",
    "estimators.predictors": "LIFEClassifier LIFERegressor",
    "hidden.cells": "CellMap",
    "hidden.chunks": "Chunk",
    "hidden.explicit": "ExplicitModel",
    "hidden.fitting": "Fit",
    "hidden.running": "Running",
    "hidden.spectral": "SpectralModel",
    "hidden.triples": "Triples",
    "hmm.cells": "CellMap",
    "hmm.channels.model": "JointModel",
    "hmm.channels.quantiser": "Quantiser",
    "hmm.checks.watch": "Reference",
    "hmm.chunks": "Chunk",
    "hmm.explicit": "ExplicitModel",
    "hmm.fitting": "Fit",
    "hmm.regimes.pairs": "Pairs",
    "hmm.regimes.sample": "SeriesSample",
    "hmm.regimes.traits": "Trait",
    "hmm.running": "Running RunningChannels",
    "hmm.spectral": "SpectralModel",
    "hmm.triples": "Triples",
    "monitor.baseline": "Baseline",
    "monitor.calibration": "Calibration Watch",
    "monitor.columns": "ColumnLimits",
    "monitor.noise": "Noise",
    "monitor.stretches": "Stretches",
    "monitor.values": "Ranges",
}
_NAMED = {f"lifestream.{module}": names.split() for module, names in _NAMED_IN_LIFESTREAM.items()}
_NAMED["lifestream_storage.roles"] = ["Roles"]
_PACKAGES = {name.rsplit(".", up)[0] for name in _NAMED for up in range(1, name.count("."))}


class Relic:
    """Receives the attributes of a pickled object whose class is gone."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("This class is no longer in the module that it was imported from.")

    @classmethod
    def from_sparse(cls, cells: Any, keys: Any, counts: Any) -> dict[str, Any]:
        """`Triples` were pickled as this call, with the flat positions of their nonzero counts."""
        return {"cells": cells, "position": keys, "count": counts}


def _missing_attribute(module: str, name: str) -> Any:
    if name == "__path__" and module in _PACKAGES:  # it is gone, or has become one file
        return []
    if name not in _NAMED.get(module, ()):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return getattr(sys.modules["lifestream"], name, Relic)  # an estimator is itself


class _Finder(MetaPathFinder, Loader):
    """Imports the released modules as usual, but gives each `_missing_attribute`."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in _NAMED and name not in _PACKAGES:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = hasattr(finder, "find_spec") and finder.find_spec(name, path, target)
            if spec and spec.loader:
                spec.loader.create_module = self.create_module  # type: ignore[method-assign]
                return spec
        return ModuleSpec(name, self)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = ModuleType(spec.name)
        if locations := spec.submodule_search_locations:
            module.__path__ = locations
        vars(module)["__getattr__"] = partial(_missing_attribute, spec.name)
        return module

    def exec_module(self, module: ModuleType) -> None:
        """A module that is gone has no code."""


def install() -> None:
    sys.meta_path.insert(0, _Finder())
