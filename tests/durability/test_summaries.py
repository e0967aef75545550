import io
import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest

from lifestream import InputError, Store
from lifestream.pipeline.ingest import without_rows as summaries
from tests.durability import helpers
from tests.durability.helpers import FEATURES, saved, table

ROLES = ["--state-column", "site"]


@pytest.fixture
def summarize(cli, tmp_path):
    def run(name, *frames, options=()):
        files = [saved(tmp_path, f"{name}{i}", frame) for i, frame in enumerate(frames)]
        ran = cli("summarize", *files, *ROLES, *options, "-o", tmp_path / f"{name}.moments.npz")
        assert ran.code == 0, ran.err
        return tmp_path / f"{name}.moments.npz"

    return run


@pytest.mark.parametrize("target", [None, "class", "numeric"])
def test_a_fit_from_sites_summaries_equals_one_from_their_rows(cli, summarize, tmp_path, target):
    frames = [table(i, s, labelled=bool(target)) for i, s in enumerate(["ab", "a", "bc"])]
    if target == "numeric":
        frames = [frame.assign(y=frame["p"] ** 3) for frame in frames]
    options = ["--target", "y"] if target else []
    north = summarize("north", *frames[:2], options=options)
    shuffled = frames[2][frames[2].columns[::-1]].rename(columns={"p": " P"})
    south = summarize("south", shuffled, options=options)
    store = Store(tmp_path / "store")
    assert cli("ingest", store.location, north, south, "--json").json["rows"] == 180

    model = store.fit(1, shrinkage=0, conditional=bool(target))

    expected = helpers.eigenvalues_of(*frames, conditional=bool(target))
    np.testing.assert_allclose(model.eigenvalues, expected, rtol=1e-9)
    assert store.verify().ok


def test_check_works_from_summaries_alone(cli, summarize, tmp_path):
    def site(seed, name, shift=0):
        frame = table(seed, "a", 2000).assign(site=name)
        return frame.assign(**{column: frame[column] + shift for column in FEATURES})

    location = tmp_path / "store"
    cli("ingest", location, summarize("old", *(site(i, f"old {i}") for i in range(5))))
    assert cli("fit", location, "-k", 2).code == 0
    cli("ingest", location, summarize("new", site(6, "same"), site(7, "moved", shift=2)))
    ran = cli("check", location, "--json")
    assert ran.code == 3
    assert [name for name, s in ran.json["states"].items() if s["verdict"] == "drift"] == ["moved"]


def test_no_row_is_in_a_summary_or_in_a_store_without_rows(summarize, tmp_path):
    frame = table(1, rows=3000)
    (out := tmp_path / "out").mkdir()
    path = shutil.move(summarize("site", frame), out)
    store = Store(out / "store")
    store.ingest(frame, state_column="site", keep_rows=False)
    store.fit(1)
    assert not helpers.traces(out, frame["p"])
    assert not [file for file in tmp_path.iterdir() if file.name.startswith(".")]
    with np.load(path, allow_pickle=False) as arrays:
        assert sum(arrays[name].nbytes for name in arrays) < 2000
        assert str(tmp_path).encode() not in arrays["lifestream"].tobytes()
        np.testing.assert_allclose(arrays["0.means"][0], frame[FEATURES][::2].mean())


@pytest.mark.parametrize("summary_first", [True, False])
def test_rows_and_their_summary_count_once(summarize, tmp_path, summary_first):
    """Though the site ordered the columns otherwise, and left the times out."""
    frame = table(1).assign(t=np.arange(60))
    summary = summarize("site", frame[frame.columns[::-1]], options=["--exclude", "t"])
    renamed, rows = shutil.copy(summary, tmp_path / "site (1).npz"), saved(tmp_path, "rows", frame)
    store = Store(tmp_path / "store")
    store.ingest(table(2).assign(t=0), state_column="site", time_column="t")
    order = [summary, rows, renamed] if summary_first else [rows, summary, renamed]
    assert [file.rows for file in store.ingest(order).files] == [60, 0, 0]
    assert store.ingest(frame, keep_rows=False).rows == 0


def test_a_summary_that_overlaps_the_store_is_refused_unless_it_replaces(summarize, tmp_path):
    store = Store(tmp_path / "store")
    store.ingest(summarize("site", table(1)))
    with pytest.raises(InputError, match=r"some files that shard 1 .* already holds"):
        store.ingest(summarize("more", table(1), table(2)))
    store.ingest(summarize("site", table(1), table(2), table(2)), changed="replace")
    assert store.status().rows == 120


def test_summaries_of_a_stuck_sensor_are_not_taken_for_copies(summarize, tmp_path):
    store, stuck = Store(tmp_path / "store"), table(0, "a").assign(p=1.0, q=0.0, r=2.0)
    days = [summarize("mon", stuck), summarize("tue", stuck), summarize("wed", stuck, table(1))]
    days += [summarize("other site", stuck.assign(site="b"))]
    assert [file.rows for file in store.ingest(days).files] == [60, 60, 120, 60]
    assert store.ingest(days, shutil.copy(days[2], tmp_path / "copy.moments.npz")).rows == 0


def test_a_state_is_forgotten_from_a_summary(summarize, tmp_path):
    frame, store = table(1, "abc"), Store(tmp_path / "store")
    store.ingest(path := summarize("site", frame))
    with np.load(path) as arrays:
        secret = arrays["2.means"]
    assert helpers.traces(store.location, secret)
    store.forget(state="c")
    assert not helpers.traces(store.location, secret)
    expected = helpers.eigenvalues_of(frame[frame["site"] != "c"])
    np.testing.assert_allclose(store.fit(1, shrinkage=0).eigenvalues, expected)


def test_a_harmed_summary_is_refused_or_read_rightly(summarize, tmp_path):
    path = summarize("site", frame := table(1))
    data, expected, refused = path.read_bytes(), helpers.eigenvalues_of(frame), 0
    for i in range(40):
        path.write_bytes(data)
        helpers.flip(path, i) if i else helpers.cut(path)
        store = Store(tmp_path / f"store{i}")
        (file,) = store.ingest(path, errors="report").files
        if file.outcome == "refused":
            refused += 1
            assert f"{path} is cut short, damaged" in file.message
            assert not (tmp_path / f"store{i}").exists()
        else:
            np.testing.assert_allclose(store.fit(1, shrinkage=0).eigenvalues, expected)
    assert refused > 20


def test_summaries_that_do_not_fit_are_refused_with_the_cause(summarize, store, monkeypatch):
    other = summarize(
        "other", table(5).rename(columns=lambda name: name if name == "site" else name + "2")
    )
    with pytest.raises(InputError, match=r"has other features than the store: see .*'q'"):
        store.ingest(other)
    with pytest.raises(InputError, match="keeps the states that it was summarised with"):
        store.ingest(summarize("named", table(5)), state="north")
    with monkeypatch.context() as newer:
        newer.setattr("lifestream.pipeline.ingest.summary_file._FORMAT", 99)
        path = summarize("newer", table(5))
    with pytest.raises(InputError, match="Upgrade lifestream"):
        store.ingest(path)
    with zipfile.ZipFile(path, "w") as archive:
        np.save(pickled := io.BytesIO(), np.array([{}]))
        archive.writestr("lifestream.npy", pickled.getvalue())
    with pytest.raises(InputError, match="not made by `lifestream summarize`"):
        store.ingest(path)
    assert not helpers.unowned(store.location)


def test_summarize_writes_nothing_unless_every_file_is_good(cli, tmp_path):
    good, output = saved(tmp_path, "good", table(1, labelled=True)), tmp_path / "site.moments.npz"
    bad = saved(tmp_path, "bad", table(2, labelled=True).assign(q=np.inf))
    bare = saved(tmp_path, "bare", table(3))
    for arguments, message in [
        ([good, bad, "-o", output], "bad.parquet"),
        ([good, bare, "-o", output], "lack the target"),
        ([good, "-o", tmp_path / "site.npz"], "must end in .moments.npz"),
        ([good, "-o", tmp_path / "none" / output.name], "Cannot write"),
    ]:
        ran = cli("summarize", *arguments, *ROLES, "--target", "y")
        assert ran.code == 2
        assert message in ran.err
        assert "in the store" not in ran.err
    assert sorted(tmp_path.iterdir()) == [bad, bare, good]


def test_summarize_warns_of_means_that_give_rows_away(cli, tmp_path):
    file = saved(tmp_path, "rows", pd.concat([table(1, "a"), table(2, "b", 3)]))
    ran = cli("summarize", file, *ROLES, "-o", tmp_path / "site.moments.npz")
    assert "In 'b', a mean is of fewer than 10 rows" in ran.err


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (table(1, "b", 2), []),
        (table(1, "b").assign(y=["rare"] + 59 * ["usual"]), ["--target", "y"]),
    ],
)
def test_summarize_refuses_moments_that_are_rows(cli, tmp_path, rows, options):
    file = saved(tmp_path, "rows", rows)
    ran = cli("summarize", file, *ROLES, *options, "-o", tmp_path / "site.moments.npz")
    assert (ran.code, list(tmp_path.iterdir())) == (2, [file])
    assert "give those rows back exactly" in ran.err


def test_states_that_do_not_fit_in_memory_take_several_passes(tmp_path, monkeypatch):
    rng, passes, summariser = np.random.default_rng(0), [], summaries.StreamSummariser
    X, states = rng.normal(size=(30_000, 40)), rng.integers(40, size=30_000)
    states[:15_000] %= 7  # the others first appear in later blocks
    np.savez(path := tmp_path / "rows.npz", x=X, site=states)
    monkeypatch.setattr(
        summaries, "StreamSummariser", lambda *a, **k: passes.append(1) or summariser(*a, **k)
    )
    tight, rows = Store(tmp_path / "tight", workers=1, memory="284MB"), Store(tmp_path / "rows")
    tight.ingest(path, state_column="site", keep_rows=False)
    rows.ingest(path, state_column="site")
    assert len(passes) > 2
    fits = [Store(store.location).fit(1, shrinkage=0).eigenvalues for store in (tight, rows)]
    np.testing.assert_allclose(*fits, rtol=1e-10)


@pytest.mark.parametrize(("precision", "close"), [("auto", True), ("float32", False)])
def test_no_rows_honours_the_precision(cli, tmp_path, precision, close):
    frame = table(1, rows=2000)
    path, location = saved(tmp_path, "rows", frame), tmp_path / "store"
    cli("ingest", location, path, *ROLES, "--no-rows", "--precision", precision)
    found, expected = Store(location).fit(1, shrinkage=0).eigenvalues, helpers.eigenvalues_of(frame)
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    assert np.allclose(found, expected, rtol=1e-11, atol=0) == close


def test_what_needs_rows_says_so(cli, tmp_path):
    store = Store(tmp_path / "store")
    with pytest.raises(InputError, match="only up to 4,096"):
        store.ingest(np.ones((2, 4097)), state="a", keep_rows=False)
    with pytest.raises(InputError, match="keep_rows=False cannot go with no_state=True"):
        store.ingest(np.ones((2, 2)), no_state=True, keep_rows=False)
    store.ingest(table(1, "abc", 300, True), state_column="site", target="y", keep_rows=False)
    ran = cli("hmm", "fit", store.location, "--column", "p")
    assert ran.code == 2
    assert "rows" in ran.err
