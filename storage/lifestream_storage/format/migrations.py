"""How what was stored or pickled in an older format is brought up to date.

Most changes to the format need no migration. A new table needs none, and nor does a new field
with a default, even one that differs for older data (see the codec). For anything else, add a
function here: to `MIGRATIONS` for the catalogue, and to `DOCUMENTS` for a model or an estimator.
Each works on plain data, since the classes move on and it must not.

Reading applies them in memory. The next commit stores the catalogue's change; folders stay as they
were written.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from lifestream_storage.format import (
    align_migrations,
    codec,
    documents,
    hmm_migrations,
    monitor_migrations,
    predictor_migrations,
)
from lifestream_storage.format.catalogue import Catalogue, Change, Json, combine

T = TypeVar("T")

Document = dict[str, Any]
Migration = Callable[[Mapping[str, Mapping[str, Json]]], Change]


def _deliveries(tables: Mapping[str, Mapping[str, Json]]) -> Change:
    """In format 1, a path's last delivery is its newest shard."""
    found: dict[str, Json | None] = {
        shard["source"]: {
            "contents": shard["contents"],
            "rows": 0 if shard["forgotten"] else shard["rows"],
            "dropped": shard["dropped"],
            "fingerprint": shard["fingerprint"],
            "shards": [int(number)],
        }
        for number, shard in tables.get("shards", {}).items()
        if shard["source"]
    }
    return {"deliveries": found}


MIGRATIONS: list[tuple[int, Migration]] = [(2, _deliveries)]
"""In order, each with the format that it leads to. It is given the tables, and gives a change."""


def migrated(catalogue: Catalogue) -> tuple[Catalogue, Change]:
    """The catalogue in today's format, and the change that took it there."""
    change: Change = {}
    for target, migration in MIGRATIONS:
        if catalogue.version and catalogue.format < target <= documents.FORMAT:
            step = migration(catalogue.tables)
            change = combine(change, step)
            tables = catalogue.after(step).tables
            catalogue = replace(catalogue, tables=tables, _parsed={}, _indexed={})
    return catalogue, change


def _life_settings(life: Document) -> Document:
    """In format 1 features were always whitened, and "auto" kept the independent directions."""
    if "whiten" in life:
        return life
    kept = "independent" if life["n_components"] == "auto" else life["n_components"]
    life.pop("_calibrated", None)
    return life | {"whiten": True, "n_components": kept}


def _metric(scored: Document) -> Document:
    """Up to format 2 a predictor's AUC did not have scikit-learn's name."""
    return scored | {"metric": "roc_auc"} if scored["metric"] == "auc" else scored


DOCUMENTS: list[tuple[int, str, Callable[[Document], Document]]] = [
    (2, "LIFE", _life_settings),
    (3, "NonparametricHMM", hmm_migrations.estimator),
    (3, "hmm counts", hmm_migrations.counts),
    (3, "hmm statistic", hmm_migrations.statistic),
    (3, "hmm model", hmm_migrations.model),
    (3, "Calibration", monitor_migrations.calibration),
    (3, "scored", _metric),
    (3, "predictor", predictor_migrations.predictor),
    (3, "Align", align_migrations.estimator),
]
"""In order, each with the format that it leads to and the `stored_as` of the class that it serves.

It is given every older document of that class, in a folder or a pickle and at any depth, before
those inside it. Pickles of formats 1 and 2 do not say which they are, so both count as format 1.
"""


def upgraded(name: str, document: Document, written_in: int) -> Document:
    """A document of the class that is stored as `name`, in today's format."""
    for target, served, migration in DOCUMENTS:
        if served == name and written_in < target:
            document = migration(dict(document))
    return document


def decoded(kind: type[T], document: Any, written_in: int) -> T:
    """The value of a document that was written in the format `written_in`."""
    return codec.from_json(kind, document, partial(upgraded, written_in=written_in))
