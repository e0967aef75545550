"""Inputs and outputs on S3, and what users are told when they cannot be reached."""

import io
import traceback

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from zarr.storage import ObjectStore

from lifestream import Store
from lifestream_storage.batch import Batch
from lifestream_storage.errors import InputError, StoreError
from lifestream_storage.writing import write_table
from tests.cluster.proxy import refusal
from tests.services import BUCKET, Dask

TOKEN = "a-session-token"


@pytest.fixture(scope="module")
def fitted(inputs, tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("fitted") / "store")
    store.ingest(inputs / "old*.parquet", state_column="site")
    store.fit()
    return store


@pytest.fixture(scope="module")
def sources(s3, inputs, tmp_path_factory):
    """The same rows on S3 in each format."""
    folder, url = tmp_path_factory.mktemp("formats"), s3.url()
    frame = pd.read_parquet(inputs / "new.parquet").drop(columns="site")
    frame.to_parquet(folder / "in.parquet")
    frame.to_csv(folder / "in.csv", index=False)
    frame.to_xarray().drop_vars("index").to_zarr(folder / "in.zarr", consolidated=False)
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        s3.put(f"{url}/{file.relative_to(folder)}", file)
    return url


@pytest.mark.parametrize("suffix", ["parquet", "csv", "zarr"])
def test_each_format_is_read_from_s3_and_written_to_it(
    s3, fitted, inputs, sources, tmp_path, suffix
):
    fitted.transform(inputs / "new.parquet", to=tmp_path / "local.npy")
    output = f"{s3.url()}/out.{suffix}"
    for _ in range(2):  # the second replaces the first
        fitted.transform(f"{sources}/in.{suffix}", to=output)
    if suffix == "zarr":
        bucket, group = ObjectStore(s3.client(), read_only=True), output.split("/", 3)[3]
        written = xr.open_zarr(bucket, group=group, consolidated=False)["features"]
    else:
        written = getattr(pd, f"read_{suffix}")(io.BytesIO(s3.get(output)))
    np.testing.assert_allclose(written, np.load(tmp_path / "local.npy"), atol=1e-9)


def test_a_large_output_goes_up_in_parts(s3, proxy):
    rows, output = np.random.default_rng(0).random((150_000, 8)), f"{s3.url()}/out.npy"
    write_table(output, list("abcdefgh"), [Batch(rows)])
    assert any("partNumber=2" in request for request in proxy.seen)
    np.testing.assert_array_equal(np.load(io.BytesIO(s3.get(output))), rows)


@pytest.mark.parametrize("part", ["store", "input", "output"])
@pytest.mark.parametrize(
    ("bucket", "variables", "message"),
    [
        ("misspelt", {}, "no such bucket|refused access"),
        (BUCKET, {"AWS_SECRET_ACCESS_KEY": "wrong"}, "refused access.*Check AWS_ACCESS_KEY_ID"),
        (BUCKET, {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "needs credentials"),
        (BUCKET, {"AWS_ACCESS_KEY_ID": ""}, "but AWS_ACCESS_KEY_ID is not"),
        (BUCKET, {"AWS_ENDPOINT_URL": "127.0.0.1:9"}, "must look like https://host:port"),
    ],
    ids=["bucket", "wrong key", "no keys", "half", "endpoint"],
)
def test_wrong_settings_are_named(
    s3, fitted, inputs, monkeypatch, part, bucket, variables, message
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    url = f"s3://{bucket}/x.parquet"
    attempts = {
        "store": lambda: Store(url).status(),
        "input": lambda: fitted.ingest(url),
        "output": lambda: fitted.transform(inputs / "new.parquet", to=url),
    }
    if bucket != BUCKET and part != "output":  # SeaweedFS takes a put as a wish for a new bucket
        message = "no such bucket"
    with pytest.raises((StoreError, InputError), match=message):
        attempts[part]()


def test_a_reader_can_use_a_store_on_a_cluster_but_not_change_it(
    s3, cli, inputs, tmp_path, monkeypatch
):
    store = Store(s3.url())
    store.ingest(inputs / "old0[01].parquet", state_column="site")
    store.fit()
    for name, value in s3.reader.items():
        monkeypatch.setenv(name, value)
    with Dask(tmp_path) as dask:
        dask.workers(1)
        options = "-o", tmp_path / "out.npy", "--scheduler", dask.address
        assert cli("transform", store.location, inputs / "new.parquet", *options).code == 0
    ran = cli("fit", store.location)
    assert (ran.code, "refused access (AccessDenied)" in ran.err) == (1, True)


@pytest.mark.parametrize(
    "variables",
    [{}, {"AWS_SKIP_SIGNATURE": "false"}, {"AWS_WEB_IDENTITY_TOKEN_FILE": "/absent"}],
    ids=["none", "must sign", "half a role"],
)
def test_no_metadata_service_is_asked_for_credentials(s3, proxy, monkeypatch, variables):
    # The proxy stands in for that service, so that a failure here stays on this machine.
    for name in s3.writer:
        monkeypatch.delenv(name)
    stand_in = dict.fromkeys(
        ["AWS_METADATA_ENDPOINT", "AWS_EC2_METADATA_SERVICE_ENDPOINT"], proxy.url
    )
    for name, value in (variables | stand_in).items():
        monkeypatch.setenv(name, value)
    with pytest.raises((StoreError, InputError), match=r"needs credentials|AWS_ROLE_ARN"):
        Store(s3.url()).status()
    assert not [request for request in proxy.seen if "/latest/" in request]


@pytest.mark.parametrize("part", ["store", "in.parquet", "in.csv", "in.zarr", "output"])
def test_a_refusal_that_quotes_the_request_is_not_repeated(
    s3, proxy, fitted, inputs, sources, part
):
    quoting = refusal(403, "SignatureDoesNotMatch", f"<CanonicalRequest>{TOKEN}</CanonicalRequest>")
    proxy.fault = lambda request: request.forward() if request.command == "HEAD" else quoting
    attempts = {
        "store": lambda: Store(s3.url()).status(),
        "output": lambda: fitted.transform(inputs / "new.parquet", to=f"{s3.url()}/out.csv"),
    }
    attempt = attempts.get(
        part, lambda: fitted.transform(f"{sources}/{part}", to=f"{s3.url()}/o.csv")
    )
    with pytest.raises((StoreError, InputError), match="SignatureDoesNotMatch") as raised:
        attempt()
    assert TOKEN not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("command", ["ingest", "run"])
def test_credentials_in_a_url_are_refused_and_not_repeated(s3, cli, inputs, tmp_path, command):
    url = f"s3://name:{TOKEN}@{BUCKET}/x.parquet"
    for store, source in [(url, inputs), (tmp_path / "store", url)]:
        ran = cli(command, store, source, "--state-column", "site")
        assert (ran.code, "must not hold credentials" in ran.err) == (2, True)
        assert TOKEN not in ran.out + ran.err


@pytest.mark.parametrize("url", ["s3://", "s3://b/a//b", "s3://b/../c", "https://127.0.0.1/store"])
def test_a_url_that_cannot_hold_a_store(s3, url):
    with pytest.raises(InputError):
        Store(url)
