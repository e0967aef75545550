"""A pickled `Align` of format 2, as today's. Its states keep their maps.

Its pool is restated in today's model, onto which later states are then mapped in today's way.
"""

from __future__ import annotations

from typing import Any

import numpy as np

Document = dict[str, Any]


def estimator(align: Document) -> Document:
    align |= {"keep_zeros": False, "nonnegative": False}
    if "_alignment" not in align:
        return align
    old, encoding = align["_alignment"], align.pop("_encoding")
    design, columns = old["design"], len(encoding["most_missing"])
    widths, is_number = np.ones(columns, int), np.ones(columns, bool)
    for category in encoding["categories"]:
        widths[category["column"]], is_number[category["column"]] = len(category["levels"]), False
    moved = np.repeat(is_number, widths)[design["free"]]
    names = align.get("feature_names_in_", [])
    names = names if len(names) == columns else [f"x{j}" for j in range(columns)]
    new_design = {
        "columns": list(names),
        "covariates": list(range(columns - _covariate_columns(align), columns)),
        "classes": design["classes"],
        "targets": 0 if design["classes"] else len(design["effects"]),
        "controlled": align.pop("_controlled"),
        "feature_map": {"encoding": encoding | {"reference": None}},
    }
    settings = {"match": old["match"], "reference": old["reference"]}
    return align | {"_alignment": _pool(old, moved) | {"settings": settings, "design": new_design}}


def _covariate_columns(align: Document) -> int:
    levels = align["_covariates"]["levels"].values()
    return sum(1 if names is None else len(names) - 1 for names in levels)


def _pool(old: Document, moved: Any) -> Document:
    design, goals, types = old["design"], old["goals"], old["types"]
    effects, target = design["effects"][:, moved], design["target"]
    shift, slopes = np.zeros(moved.sum()), effects[:0]
    if residual := design["residual"]:
        shift = residual["bias"][moved]
        slopes = -np.delete(residual["weights"], design["free"], axis=0)[:, moved]
    covariance = (types["within"] if types else goals[0])["covariance"][np.ix_(moved, moved)]
    unit = np.sqrt(np.where(covariance.diagonal() > 0, covariance.diagonal(), 1))
    means = np.array([goal["mean"][moved] for goal in goals]) - shift
    pool = {"counts": np.array([goal["count"] for goal in goals]), "middle": np.zeros(len(slopes))}
    alignment: Document = {"spread": unit}
    if types:
        mixture = types["mixture"]
        means, pool["counts"] = types["centres"][:, moved] - shift, mixture["counts"]
        alignment["projection"] = mixture["axes"]["weights"][moved] / np.sqrt(2)
        alignment["types"] = mixture["types"].tolist()
    elif design["classes"]:
        means = means + effects - target["mean"] @ effects
        pool["counts"] = target["mean"] * target["count"] + 1e-9
        values, vectors = np.linalg.eigh(covariance / np.outer(unit, unit))
        alignment["projection"] = vectors / np.sqrt(values.clip(0) + 0.01) / unit[:, None]
    elif len(effects):
        means, slopes = means - target["mean"] @ effects, np.vstack([slopes, effects])
        pool["middle"] = np.append(pool["middle"], target["mean"])
        pool["reading"] = np.linalg.pinv(effects / unit) / unit[:, None]
    if old["guarded"] and not len(effects):
        some = np.flatnonzero(moved)[:: max(-(-moved.sum() // 512), 1)]
        alignment["shapes"] = [
            {
                "count": goal["count"],
                "mean": (goal["mean"] - (residual["bias"] if residual else 0))[some],
                "covariance": goal["covariance"][np.ix_(some, some)],
            }
            for goal in goals
        ]
    if old["match"] == "covariance":
        pool["covariance"] = covariance
    variances = np.tile(covariance.diagonal(), (len(means), 1))
    pool |= {"means": means, "variances": variances, "unit": unit, "slopes": slopes}
    return alignment | {"pool": pool}
