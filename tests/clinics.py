"""Tables as clinics have them: with gaps, categories, identifiers, and a test that one lacks."""

import numpy as np
import pandas as pd

FEATURES = ["age", "smoker", "marker", "assay"]


def clinic(seed, site, rows=400):
    """No column depends on the site, except that "c" lacks `assay` and only "d" has pipes."""
    rng = np.random.default_rng(seed)
    ill = rng.integers(2, size=rows)
    smoker = np.where(rng.random(rows) < 0.2 + 0.4 * ill, "daily", "never").astype(object)
    smoker[rng.random(rows) < 0.1] = "former"
    smoker[rng.random(rows) < 0.05] = None
    if site == "d":
        smoker[:12] = "pipe"
    marker = rng.normal(size=rows) + ill
    assay = 1e4 + marker + 0.5 * rng.normal(size=rows) + ill
    return pd.DataFrame(
        {
            "patient": [f"{site}{seed}-{i}" for i in range(rows)],
            "age": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(50, 9, rows)),
            "smoker": smoker,
            "marker": marker,
            "assay": np.nan if site == "c" else assay,
            "ill": ill,
            "site": site,
        }
    )


def clinics(sites="abcd"):
    return pd.concat([clinic(i, site) for i, site in enumerate(sites)], ignore_index=True)


def by_hand(table, learned):
    """The encoded features, by pandas."""

    def encoded(own):
        levels = {f"smoker={k}": (own.smoker == k) * 1.0 for k in ("daily", "former", "pipe")}
        flags = pd.DataFrame(levels).where(own.smoker.isin(learned.smoker.dropna()))
        return pd.concat([own.age, flags, own.marker, own.assay], axis=1)

    return encoded(table).fillna(encoded(learned).mean())
