"""No output overwrites a file that was ingested, or that is being read."""

import numpy as np
import pytest

from lifestream import InputError, Store
from tests.durability.helpers import FEATURES, saved, table


@pytest.fixture
def store(tmp_path):
    """Moments only, so that its files are the only copy of the rows."""
    store = Store(tmp_path / "store", workers=1)
    for seed, name in enumerate(["base", "gone"]):
        table(seed).to_csv(tmp_path / f"{name}.csv", index=False)
    (tmp_path / "copy.csv").write_bytes((tmp_path / "base.csv").read_bytes())
    np.savez(tmp_path / "emb.npz", **{name: table(2)[name] for name in FEATURES})
    store.ingest(*sorted(tmp_path.glob("*.csv")), state_column="site", keep_rows=False)
    store.forget(shard=2)
    store.fit(1)
    return store


@pytest.mark.parametrize("name", ["base.csv", "copy.csv", "gone.csv", "link.csv", "in/../base.csv"])
def test_transform_spares_ingested_files_under_any_name(cli, store, tmp_path, name):
    (tmp_path / "link.csv").symlink_to("base.csv")
    (tmp_path / "in").mkdir()
    before = (tmp_path / name).read_bytes()
    ran = cli("transform", store.location, saved(tmp_path, "new", table(5)), "-o", tmp_path / name)
    assert (ran.code, (tmp_path / name).read_bytes()) == (2, before)
    assert "was ingested" in ran.err


def test_export_and_report_spare_them_and_replace_their_own_outputs(store, tmp_path):
    model = store.model()
    store.ingest(tmp_path / "emb.npz", state="a", keep_rows=False)  # after the model was loaded
    (tmp_path / "page.html").symlink_to("base.csv")
    with pytest.raises(InputError, match="was ingested"):
        model.export(tmp_path / "emb.npz")
    with pytest.raises(InputError, match="was ingested"):
        store.report(tmp_path / "page.html")
    for _ in range(2):
        model.export(tmp_path / "model.npz")


def test_an_ingested_zarr_output_is_neither_replaced_nor_entered(store, tmp_path):
    store.transform(tmp_path / "base.csv", to=tmp_path / "out.zarr")
    other = Store(tmp_path / "other")
    other.ingest(tmp_path / "out.zarr", state="a")
    other.ingest({"features_0": np.arange(9.0)}, state="b")
    other.fit(1)
    for output in "out.zarr", "out.zarr/inner.csv":
        with pytest.raises(InputError, match="was ingested"):
            other.transform(tmp_path / "base.csv", to=tmp_path / output)


def test_summarize_spares_its_inputs(cli, tmp_path):
    first, output = saved(tmp_path, "first", table(1)), tmp_path / "site.moments.npz"
    for _ in range(2):
        assert cli("summarize", tmp_path, "--state-column", "site", "-o", output).code == 0
    ran = cli("summarize", first, output, "--state-column", "site", "-o", output)
    assert (ran.code, "also an input" in ran.err) == (2, True)


def test_align_predict_and_hmm_score_spare_them_too(cli, tmp_path):
    store, rows = Store(tmp_path / "own", workers=1), table(1, "abc", 600, labelled=True)
    base, new = saved(tmp_path, "base", rows), saved(tmp_path, "new", table(2, "a", labelled=True))
    store.ingest(base, state_column="site", target="y")
    store.fit()
    store.hmm.fit("p", 1)
    before = base.read_bytes()
    for command in ["align"], ["predict"], ["hmm", "score"]:
        ran = cli(*command, store.location, new, "-o", base)
        assert (ran.code, "was ingested" in ran.err, base.read_bytes()) == (2, True, before)
        assert "also an input" in cli(*command, store.location, new, "-o", new).err
