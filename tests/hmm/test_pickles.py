"""A pickled estimator holds no rows, and still checks and learns."""

import pickle

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.metrics import adjusted_rand_score

from benchmarks.hmm.planted import slow_regimes
from lifestream import DataError, LifestreamWarning, NonparametricHMM


def series(seed, channels, rows=4000, count=2):
    rng = np.random.default_rng(seed)
    regimes = slow_regimes(rows, count, 50, rng)
    return (rng.standard_normal((rows, channels)) + 4 * regimes[:, None]).squeeze(), regimes


def reloaded(hmm):
    return pickle.loads(pickle.dumps(hmm))


@pytest.fixture(scope="module", params=[1, 3])
def fitted(request):
    return NonparametricHMM().fit(series(0, request.param)[0]), request.param


def test_neither_values_nor_their_cells_are_in_the_bytes(fitted):
    hmm, channels = fitted
    values, data, whole = series(0, channels)[0], pickle.dumps(hmm), pickle.dumps(vars(hmm))

    def found(data):
        shifts = (data[at : at + (len(data) - at) // 8 * 8] for at in range(8))
        numbers = np.concatenate([np.frombuffer(part, np.uint64) for part in shifts])
        return np.isin(values.view(np.uint64), numbers)

    assert found(whole).all()
    assert not found(data).any()
    cells = hmm._fit.model.cells.index(values)
    for run in (cells[:12], cells[2000:2012], cells[-12:]):
        for layout in (run, np.column_stack([run[1:], run[:-1]])):
            assert not any(layout.astype(t).tobytes() in data for t in ("u1", "i2", "i4", "i8"))


def test_a_loaded_model_gives_the_same_check(fitted):
    hmm, channels = fitted
    loaded, calm = reloaded(hmm), series(1, channels)[0]
    for values, verdict in [(calm, "ok"), (calm + 1.5, "drift")]:
        before, after = hmm.check(values), loaded.check(values)
        assert (after.verdict, after.limits) == (verdict, before.limits)
        assert after.comparison == before.comparison
    with pytest.raises(DataError, match="pass an ordinary series"):
        loaded.check(calm, window=50)
    assert loaded.check(calm, window=50, reference=series(0, channels)[0]).verdict == "ok"


def test_a_loaded_model_remembers_regimes_that_its_next_rows_lack(fitted):
    hmm, channels = fitted
    values, regimes = series(2, channels)
    for part in np.array_split(values[regimes == 0][:150], 2):
        hmm = reloaded(hmm).partial_fit(part)
    assert adjusted_rand_score(regimes, hmm.decode(values)) > 0.97
    np.testing.assert_allclose([r.duration for r in hmm.regimes_], 50, rtol=0.4)
    assert hmm.check(values).verdict == "ok"


def test_rows_too_few_for_a_model_are_not_saved():
    with pytest.warns(LifestreamWarning, match="saved unfitted"):
        loaded = reloaded(NonparametricHMM().partial_fit([1.5, 2.5, 4.0]))
    with pytest.raises(NotFittedError):
        loaded.predict([1.0])
