"""A calibration of format 1 or 2, whose columns had limits of their own, in today's form."""

from __future__ import annotations

from typing import Any

import numpy as np

Document = dict[str, Any]


def calibration(old: Document) -> Document:
    """Each column's level, spread and ends become statistics of a `Normal`, with no units."""
    watches = [watch | _columns(watch, old.get("ranges")) for watch in old.get("watches", ())]
    return old | {"watches": watches, "outdated": True}


def _columns(watch: Document, ranges: Document | None) -> Document:
    if not (ranges and (limits := watch.get("columns"))):
        return {}
    varies, width = ranges["spread"] > 0, len(ranges["spread"])
    scale = np.array([np.where(varies, ranges["spread"], 1), np.ones(width)])
    within = limits["within"] / scale[0] ** 2

    def statistics(moments: Any, ends: Any, distance: float = 0.0) -> Any:
        return np.concatenate([np.ravel(moments), np.ravel(ends + 0 * scale), [distance]])

    stretches = watch.get("stretches") or {"lengths": np.ones(1), "columns": [0 * scale]}
    added = [statistics(a * [within, scale[1]], 3 * a[0]) for a in stretches["columns"]]
    ends = ranges["end_centre"] if ranges["states"] >= 3 else np.nan
    varying = statistics([varies, varies], varies) > 0
    variance = statistics(limits["variance"] / scale**2, ranges["end_variance"])
    farthest = limits["centre"] - limits["lowest"], limits["highest"] - limits["centre"]
    cautious = {"family": "columns", "size": width, "spares_seen": True}
    tests = [cautious | {"gross": 5.0}, cautious | {"gross": np.log(5)}]
    normal = {
        "tests": [*tests, {"family": "ends", "size": 2 * width, "side": 1}, {"family": "distance"}],
        "rows": limits["rows"],
        "straying": {
            "noise": statistics([within, limits["tails"] / 2], 3),
            "lengths": stretches["lengths"],
            "added": np.array(added),
        },
        "centre": np.where(varying, statistics(limits["centre"] / scale, ends), np.nan),
        "variances": np.array([0 * variance, variance]),
        "counts": np.array([[1.0], [limits["states"]]]) + 0 * variance,
        "persistence": np.ones_like(variance),
        "farthest": np.array([statistics(side / scale, 0) for side in farthest]),
    }
    gauge = {"by_column": True, "within": limits["within"], "axes_": np.empty((0, width))}
    return {"normal": normal, "gauge": gauge | {"shares": False}}
