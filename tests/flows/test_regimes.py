"""An unattended store whose states are hidden regimes."""

import numpy as np
import pandas as pd

from benchmarks.hmm.planted import slow_regimes
from tests.flows.test_passes import once

__all__ = ["once"]


def rows(seed, shift=0.0):
    rng = np.random.default_rng(seed)
    regimes, values = slow_regimes(4000, 4, 50, rng), rng.standard_normal((4000, 4))
    values[:, :2] += 6 * np.c_[regimes % 2, regimes // 2]
    values[:, 3] += shift
    return pd.DataFrame(values, columns=list("abcd"))


def test_arrivals_are_tagged_by_the_refitted_model_and_then_checked_by_life(plant, once):
    plant.store.ingest(rows(0), no_state=True)
    plant.store.hmm.fit()
    plant.store.hmm.tag()
    plant.store.fit(n_components=2)
    plant.store.hmm.fit(random_state=1)
    plant.path.write_text(
        'store = "store"\ninbox = {path = "inbox", settle = 0}\ningest.no_state = true'
    )
    for seed, shift, drifted in [(1, 0.0, 0), (2, 3.0, 4)]:
        plant.drop(f"{seed}.parquet", rows(seed, shift))
        states = once().json["check"]["states"]
        assert sorted(states) == [f"regime-{number}" for number in range(4)]
        assert sum(state["verdict"] == "drift" for state in states.values()) == drifted
