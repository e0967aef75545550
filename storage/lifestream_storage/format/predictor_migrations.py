"""A predictor of format 2, as a document of today's.

Row by row it gives what it gave. Its ways of adapting become today's: matching a state's means,
scales or covariance becomes a head on the relative view, and following the classes and estimating
the level carry over. Its gate read signs that no longer exist, so it gets a fixed one.
"""

from __future__ import annotations

from typing import Any

import numpy as np

Document = dict[str, Any]

_MATCHES = "means", "scales", "covariance"
_UNBOUNDED = 1e150


def predictor(old: Document) -> Document:
    front, task, mean = old["front"], dict(old["task"]), old["goal"]["mean"]
    width, classes = len(mean), len(task["classes"])
    outputs = classes or len(task["variances"])
    recipes = [*old["fixed"], *old["usual"], *filter(None, [old.get("watcher")])]
    shares = next((r["classes"]["shares"] for r in recipes if r.get("classes")), np.ones(classes))
    task["shares"] = ((shares + 1e-12) / shares.sum()).tolist()

    variance = old["goal"]["covariance"].diagonal().clip(1e-12)
    scaled = any(r["choice"]["alignment"] in _MATCHES[1:] for r in old["usual"])
    prior = {
        "mean": mean,
        "variance": variance,
        "mean_rows": np.ones(width),
        "variance_rows": np.full(width, 8 if scaled else _UNBOUNDED),
        "unit": np.sqrt(1.05 * variance),
    }
    views = {"plain": _limits(width, _UNBOUNDED), "own": _limits(width, 30), "prior": prior}
    members, weights = [_member(old["fixed"], "plain")], [0.0]
    for view in "plain", "relative":
        aligned = view == "relative"
        if own := [r for r in old["usual"] if (r["choice"]["alignment"] in _MATCHES) == aligned]:
            weights.append(len(own) / len(old["usual"]))
            members.append(_member(own, view, 1 / weights[-1], mean if aligned else None))
    return {
        "task": task,
        "frame": {"order": np.arange(len(front["weights"])), "projection": _linear(front)},
        "views": views | {"frequencies": np.zeros((2 * width, 1), np.float32)},
        "members": members,
        "alone": {"weights": np.eye(len(members))[0]},
        "adapter": _adapter(old, np.array(weights), outputs) if old["usual"] else None,
        "target_range": np.outer([-_UNBOUNDED, _UNBOUNDED], np.ones(outputs)),
    } | {name: old[name] for name in ("expected", "unadapted", "plain")}


def _limits(width: int, reach: float) -> Document:
    ones = np.ones(width)
    return {"low": -reach * ones, "high": reach * ones, "centre": 0 * ones, "scale": ones}


def _linear(old: Document) -> Document:
    return {"kind": "linear", "weights": old["weights"], "bias": old["bias"]}


def _member(recipes: list[Document], view: str, factor: float = 1, shift: Any = None) -> Document:
    """The weighted sum of these recipes' heads, on rows to which `shift` has been added."""
    first = recipes[0]["head"]
    if "model" in first:  # the user's estimator, behind an affine map, of which there was one
        head = _linear(first)
    else:
        head = {"kind": "linear"} | {
            part: factor * sum(float(r["weight"]) * r["head"][part] for r in recipes)
            for part in ("weights", "bias")
        }
    if shift is not None:
        weights = head["weights"]
        head["bias"] = head["bias"] + (shift * weights if weights.ndim == 1 else shift @ weights)
    if "model" in first:
        foreign = first | {"kind": "foreign", "outputs": len(first["offset"])}
        head = {"kind": "chain", "steps": [head, foreign]}
    return {"kind": "your estimator" if "model" in first else "linear", "view": view, "head": head}


def _adapter(old: Document, weights: Any, outputs: int) -> Document:
    recipes, covariance = old["usual"], old["goal"]["covariance"]
    width, classes = len(covariance), bool(old["task"]["classes"])
    followed = next((r for r in recipes if "classes" in r["choice"]["refinement"]), None)
    levels = []
    if not classes:
        slopes, bias = np.zeros((2 * width, outputs)), np.zeros(outputs)
        for recipe in (r for r in recipes if r.get("level")):
            slopes[:width] += float(recipe["weight"]) * recipe["level"]["weights"]
            bias += float(recipe["weight"]) * recipe["level"]["bias"]
        levels = [{"weights": weights, "regression": _linear({"weights": slopes, "bias": bias})}]

    # The gate's signs are measured along the directions that tell the classes apart.
    watcher = (old.get("watcher") or {}).get("classes")
    axes = watcher["basis"] @ watcher["centres"].T if watcher else np.eye(width)
    values, vectors = np.linalg.eigh(axes.T @ covariance @ axes)
    real = values > 1e-6 * values[-1]
    axes = axes @ vectors[:, real] / np.sqrt(values[real])
    usual = {
        "directions": axes,
        "centre": old["goal"]["mean"] @ axes,
        "between": np.ones(axes.shape[1]),
        "variance": covariance.diagonal().clip(1e-12),
    }
    # It adapts unless a batch is small (sign 0), or narrow in the direction of its offset (sign 2).
    parts, chosen = (5, 3) if followed else (2, 1) if classes else (3, 2)
    slopes, bias = np.zeros((6, parts)), np.full(parts, -50.0)
    slopes[0, chosen], slopes[2, chosen], bias[[0, chosen]] = 24, 8 * classes, (0, 9)
    logits = _linear({"weights": slopes, "bias": bias})
    return {
        "blend": {"weights": weights},
        "usual": usual,
        "classes": followed and followed["classes"],
        "levels": levels,
        "gate": {"centre": np.zeros(6), "scale": np.ones(6), "logits": logits},
        "whole_trust": 0.9,
    }
