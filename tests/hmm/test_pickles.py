"""A pickled estimator holds no rows, and still checks and learns."""

import lzma
import pickle
from pathlib import Path

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.metrics import adjusted_rand_score

from benchmarks.hmm.planted import slow_regimes
from lifestream import DataError, LifestreamWarning, NonparametricHMM
from tests.fixtures import make_pickles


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
    cells = hmm._fit.model.cells.index(values.reshape(4000, -1))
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


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
@pytest.mark.filterwarnings("ignore:.*outside the learned range")
@pytest.mark.parametrize("name", ["polished", "spectral", "unsolved", "counted"])
def test_a_pickle_of_the_first_release_gives_what_it_gave_and_goes_on(name):
    """The file holds a pickle of four models, and their predictions of the first 100 values.

    Three learned from these values, "unsolved" by `partial_fit`. "counted" learned from enough
    others to freeze its cells.
    """
    values = np.random.default_rng(0).standard_normal(600) + 4 * (np.arange(600) // 50 % 2)
    file = Path(__file__).parents[1] / "fixtures" / "hmm-0.1.0.pickle.xz"
    models, predictions = pickle.loads(lzma.decompress(file.read_bytes()))
    hmm = pickle.loads(models)[name]
    for model in hmm, reloaded(hmm):
        predicted = model.predict(values[:100])
        if name == "unsolved":  # It holds only rows, which today's method then fits.
            errors = np.abs([predicted, predictions[name]] - values[:100]).mean(axis=1)
            assert errors[0] < errors[1] + 0.02
        else:
            np.testing.assert_allclose(predicted, predictions[name], atol=1e-6)
    before = hmm.score(values + 1)
    assert hmm.partial_fit(np.tile(values + 1, 5)).score(values + 1) > before


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_model_of_cells_alone_learns_on_and_raises_no_false_alarm():
    file = Path(__file__).parents[1] / "fixtures" / "estimators-v2.pickle.xz"
    hmm = pickle.loads(pickle.loads(lzma.decompress(file.read_bytes()))["hmm, channels"][0])
    hmm.partial_fit(make_pickles.series(2, 3)[:200])
    assert hmm.check(make_pickles.series(3, 3)).verdict == "ok"
