"""Default features against the user's own columns, on thirteen real tables. See `protocol`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import process_time
from typing import Any

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline

from benchmarks.accuracy import protocol
from benchmarks.accuracy.protocol import Data
from benchmarks.accuracy.reporting import Table, parser_for, running
from lifestream import LIFE

_MOST_BOOSTED_COLUMNS = 150


def boosting(metric: str) -> Any:
    kind = HistGradientBoostingRegressor if metric == "r2" else HistGradientBoostingClassifier
    return kind(max_iter=60, random_state=0)


def fitted(learning: Data, **settings: Any) -> LIFE:
    return LIFE(**settings).fit(learning.X, learning.y, states=learning.states)


def after(life: LIFE | None, make: Callable[[str], Any], learning: Data) -> Any:
    """A model of the kind that `make` gives, on LIFE's features or else on the columns."""
    steps = [FrozenEstimator(life)] if life else []
    return make_pipeline(*steps, make(learning.metric)).fit(learning.X, learning.y)


def compare(data: Data, splits: list[protocol.Split], trees: bool) -> dict[str, float]:
    """Each method's mean over held-out states, and how many default fits dropped anything."""
    scores: dict[str, list[float]] = {}
    dropped = 0
    for learning, held in protocol.standardised(data, splits):
        life = fitted(learning)
        dropped += life.variance_kept_ < 1
        models = {
            "Columns": after(None, protocol.plain_model, learning),
            "LIFE": after(life, protocol.plain_model, learning),
            '"independent"': after(
                fitted(learning, n_components="independent"), protocol.plain_model, learning
            ),
        }
        if trees:
            models["Trees, columns"] = after(None, boosting, learning)
            models["Trees, LIFE"] = after(life, boosting, learning)
        for name, model in models.items():
            scores.setdefault(name, []).extend(protocol.score(model, s, learning) for s in held)
    return {name: float(np.mean(own)) for name, own in scores.items()} | {"Fits that drop": dropped}


def cost(data: Data) -> float:
    """The CPU time of a default fit, over that of one with k given. Each is the least of three."""

    def seconds(fit: Callable[[], object]) -> float:
        start = process_time()
        fit()
        return process_time() - start

    default, given = (
        min(seconds(partial(fitted, data, n_components=k)) for _ in range(3)) for k in ("auto", 1)
    )
    return default / given


def main(arguments: list[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds tables/, activity/, gas/")
    parser.add_argument("--tables", nargs="+", default=protocol.TABLES, metavar="NAME")
    parser.add_argument("--trees", action="store_true", help="boosted trees too, on narrow tables")
    options = parser.parse_args(arguments)
    by_fold, by_pair = Table("Five folds"), Table("Two learning states")
    with running():
        for name in options.tables:
            try:
                data = protocol.load(options.data, name)
            except (OSError, ValueError):
                raise SystemExit(f"{options.data} lacks {name}. See docs/results.md.") from None
            trees = options.trees and data.X.shape[1] <= _MOST_BOOSTED_COLUMNS
            for table, split in ((by_fold, protocol.folds), (by_pair, protocol.pairs)):
                splits = split(data.states)[: 1 if options.quick else None]
                for method, value in compare(data, splits, trees and table is by_fold).items():
                    table.add(name, method, value)
            by_fold.add(name, "Cost", cost(data))
    for table in (by_fold, by_pair):
        rows = list(table.rows.values())
        for method in ("Columns", "LIFE", '"independent"'):
            table.add("**Mean**", method, np.mean([row[method] for row in rows]))
        print(table)


if __name__ == "__main__":
    main()
