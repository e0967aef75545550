"""Hidden Markov models up to format 2, when one channel and several had classes of their own."""

from __future__ import annotations

from typing import Any

import numpy as np

Document = dict[str, Any]


def estimator(hmm: Document) -> Document:
    """One channel kept its last rows in place of a sample. In format 1 it was the only kind."""
    if "_running" in hmm:
        running, solved = hmm.pop("_running"), hmm.pop("_solved")
        hmm["_learned"] = {"running": running, "solved": solved, "current": solved is not None}
    if "_learned" not in hmm:
        return hmm
    learned = hmm["_learned"]
    running = {"names": [], "withheld": 0} | learned["running"]
    if recent := running.get("recent"):
        rows = recent | {"values": recent["values"][:, None]}
        seen = len(rows["values"])
        draws = np.random.default_rng(0).random(seen)[np.arange(seen) // 2000]
        running["sample"] = rows | {"draws": draws, "seen": seen}
        running["tail"] = {name: rows[name][-2:] for name in ("values", "starts")}
    references = [learned["withheld"]] if learned.get("withheld") else []
    withheld = {"withheld": running["withheld"], "references": references}
    return hmm | {"_learned": running | learned | withheld}


def counts(old: Document) -> Document:
    """One channel had only its triples, and several had only their pairs."""
    if "pairs" in old or "counts" in old:
        none = np.empty(0, np.int64)
        return old | {"pairs": old.get("pairs", old.get("counts")), "position": none, "count": none}
    size = len(old["cells"]["edges"]) - 1
    pairs = np.zeros((4, size, size), np.int64)
    np.add.at(pairs[0].reshape(-1), old["position"] % size**2, old["count"])
    return old | {"singles": pairs[0].sum(axis=0), "pairs": pairs}


def statistic(old: Document) -> Document:
    """The arrays of the cells and of the counts lay beside the others."""
    inside = old | {"cells": old | old.get("cells", {})}
    return old | {"inside": inside, "max_gap": old["max_gap"] or "inf"}


def model(old: Document) -> Document:
    """Each kind of model had a field, and the evidence for its size was not kept."""
    fitted = old["explicit"] or old["spectral"] or old["joint"]
    lasting = old.get("lasting") and old["lasting"] | {"cells": fitted["cells"]}
    fit = {"model": fitted, "lasting": lasting, "singular_values": np.empty(0), "noise": "nan"}
    return old | {"fit": fit | {"bandwidth": old["bandwidth"]}}
