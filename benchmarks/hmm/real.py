"""One-step error on real series, beside hmmlearn, autoregression and persistence."""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor
from threadpoolctl import threadpool_limits

from benchmarks.hmm.peers import Peer
from benchmarks.hmm.planted import Floats
from lifestream import LifestreamWarning, NonparametricHMM

SERIES = {
    "laser": ("intensity", 8000),
    "geyser": ("waiting", 200),
    "ethernet": ("count", 3000),
}
"""Each file's column, and how many of its first rows are for learning."""
WARM_UP = 10
"""The first test rows, which every method sees and none is scored on."""


def lagged(model: LinearRegression, lags: int, train: Floats, test: Floats) -> Floats:
    windows = sliding_window_view(train, lags + 1)
    model.fit(windows[:, :-1], windows[:, -1])
    return model.predict(sliding_window_view(test[WARM_UP - lags : -1], lags))


def errors(train: Floats, test: Floats, starts: int) -> dict[str, str]:
    """Return each method's mean absolute error. With no starts, hmmlearn is left out."""

    def error(prediction: Floats) -> str:
        return f"{np.abs(prediction - test[WARM_UP:]).mean():.4g}"

    polished = NonparametricHMM("validate").fit(train)
    spectral = NonparametricHMM("validate", method="spectral").fit(train)
    found = {
        "polished": f"{error(polished.predict(test)[WARM_UP:])} ({polished.n_states_})",
        "its median": error(polished.predict_quantiles(test, 0.5)[WARM_UP:, 0]),
        "spectral": f"{error(spectral.predict(test)[WARM_UP:])} ({spectral.n_states_})",
        "its restarts": f"{spectral.check(test).scores.restart_share:.0%}",
    }
    if starts:
        # hmmlearn's priors on the variance assume values of order one.
        centre, scale = train.mean(), train.std()
        peer = Peer.fit((train - centre) / scale, polished.n_states_, 1, starts)
        prediction = peer.predict((test - centre) / scale) * scale + centre
        found["GaussianHMM"] = error(prediction[WARM_UP:])
    return found | {
        "AR(10)": error(lagged(LinearRegression(), 10, train, test)),
        "5 neighbours": error(lagged(KNeighborsRegressor(5), 3, train, test)),
        "persistence": error(test[WARM_UP - 1 : -1]),
        "constant median": error(np.median(train)),
    }


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder that holds series/")
    parser.add_argument("--starts", type=int, default=3, help="hmmlearn's starts; 0 leaves it out")
    parser.add_argument("--quick", action="store_true", help="a small run, to see that it works")
    options = parser.parse_args(arguments)
    series = {"geyser": SERIES["geyser"]} if options.quick else SERIES
    starts = 0 if options.quick else options.starts
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", LifestreamWarning)
        for number, (name, (column, split)) in enumerate(series.items()):
            values = pd.read_csv(options.data / "series" / f"{name}.csv")[column].to_numpy(float)
            found = errors(values[:split], values[split:], starts)
            if not number:
                print("| series |", " | ".join(found), "|\n" + "|---" * (len(found) + 1) + "|")
            print(f"| {name} |", " | ".join(found.values()), "|", flush=True)


if __name__ == "__main__":
    main()
