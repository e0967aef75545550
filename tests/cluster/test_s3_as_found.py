"""Buckets as other tools leave them, and credentials as AWS's own tools find them."""

import json
import sys
import time
from urllib.parse import parse_qs, urlsplit

import pytest

from lifestream_storage.backends.opening import open_backend
from lifestream_storage.errors import StoreError
from lifestream_storage.reading import expand
from tests.cluster.proxy import refusal as refused
from tests.reading.helpers import mentions, read, refusal


def also_list(proxy, url, *keys):
    """Add keys to the listings of a prefix, as AWS would show them. SeaweedFS tidies them away."""
    prefix = url.split("/", 3)[3]
    items = "".join(
        f"<Contents><Key>{prefix}/{key}</Key><LastModified>2024-01-01T00:00:00Z</LastModified>"
        f"<Size>0</Size></Contents>"
        for key in keys
    )

    def answer(request):
        status, headers, body = request.forward()
        if parse_qs(urlsplit(request.path).query).get("prefix") == [f"{prefix}/"]:
            body = body.replace(b"</ListBucketResult>", f"{items}</ListBucketResult>".encode())
            headers.pop("Content-Length", None)
        return status, headers, body

    proxy.fault = answer


def test_folder_markers_are_not_files(s3, proxy):
    url = s3.url()
    file = s3.put(f"{url}/out.csv/part-0.csv", b"a\n1\n")
    also_list(proxy, url, "", "out.csv/", "empty.parquet/")
    assert expand([url]) == [file]
    assert [entry.key for entry in open_backend(url).walk("")] == ["out.csv/part-0.csv"]


def test_a_key_with_an_empty_part_is_refused_alone(s3, proxy):
    url = s3.url()
    file = s3.put(f"{url}/a.csv", b"a\n1\n")
    also_list(proxy, url, "b//c.csv")
    good, bad = expand(expand([url]))
    assert (good, read(good).features.tolist()) == (file, [[1]])
    mentions(refusal(bad), "b//c.csv", "empty part", "Rename")


def test_a_conflict_is_waited_out(s3, proxy):
    backend, started = open_backend(s3.url()), []

    def busy_at_first(request):
        started.extend([time.monotonic()] * request.is_commit)
        conflict = request.is_commit and len(started) <= 4
        return refused(409, "ConditionalRequestConflict") if conflict else request.forward()

    proxy.fault = busy_at_first
    assert backend.create("log/0.json", b"{}")
    assert started[-1] - started[0] > 1


@pytest.mark.parametrize("way", ["profile", "process", "container"])
def test_credentials_are_found_as_aws_tools_find_them(s3, proxy, tmp_path, monkeypatch, way):
    url = s3.put(f"{s3.url()}/a.csv", b"a\n1\n")
    key, secret = s3.writer["AWS_ACCESS_KEY_ID"], s3.writer["AWS_SECRET_ACCESS_KEY"]
    given = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": secret}
    (tmp_path / "given.py").write_text(f"print({json.dumps(given)!r})")
    (tmp_path / "config").write_text(
        f"[profile profile]\naws_access_key_id={key}\naws_secret_access_key={secret}\n"
        f"[profile process]\ncredential_process={sys.executable} {tmp_path / 'given.py'}\n"
        "[profile container]\n"
    )

    def hand_out(request):
        if request.path != "/role":
            return request.forward()
        assert request.headers["Authorization"] == "token"
        lasting = given | {"Token": None, "Expiration": "2100-01-01T00:00:00Z"}
        return 200, {}, json.dumps(lasting).encode()

    proxy.fault = hand_out
    for name in s3.writer:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", way)
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{proxy.url}/role")
    monkeypatch.setenv("AWS_CONTAINER_AUTHORIZATION_TOKEN", "token")
    assert expand([url.removesuffix("/a.csv")]) == [url]
    assert read(url).features.tolist() == [[1]]
    assert ("GET /role" in proxy.seen) == (way == "container")


def test_a_misspelt_profile_is_named(s3, monkeypatch):
    url = s3.url()
    monkeypatch.setenv("AWS_PROFILE", "wrok")
    with pytest.raises(StoreError, match="wrok"):
        open_backend(url).read("x")
