"""The URLs that are accepted. None may hold a secret, as URLs are recorded and logged."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from lifestream_storage.backends import s3
from lifestream_storage.errors import InputError

if TYPE_CHECKING:
    from obstore.store import S3Store


def is_url(location: str) -> bool:
    return "://" in location


def is_http(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def check_url(url: str) -> None:
    """Refuse a URL of an unknown kind or with a secret, without repeating it."""
    parts = urlsplit(url)
    if "@" in parts.netloc:
        raise InputError(
            "A URL must not hold credentials, as it is recorded in the store and in logs. "
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead."
        )
    if is_http(url) and parts.query:
        raise InputError(
            "A URL must not hold a query (?...): it may be a secret, and the URL is recorded "
            "in the store and in logs. Download the file first, or use an s3:// URL."
        )
    if not is_http(url) and parts.scheme != "s3":
        raise InputError(
            f"{parts.scheme}:// URLs are not supported. Use a path, s3://, https:// or http://."
        )


def is_addressable(key: str) -> bool:
    """Whether obstore can name this key. S3 allows others, such as `a//b` and `a/../b`."""
    parts = key.split("/") if key else []
    return {"", ".", ".."}.isdisjoint(parts) and all(c >= " " and c != "\x7f" for c in key)


def objects(url: str) -> Iterator[s3.Object]:
    """Every file under an s3:// prefix, with its key relative to that."""
    prefix = connect(url)[1]
    return s3.objects(url.split("/")[2], f"{prefix}/" if prefix else "")


def connect(url: str) -> tuple[S3Store, str]:
    """The bucket that an s3:// URL names, and the key within it."""
    check_url(url)
    if is_http(url):
        raise InputError(f"{url} cannot be listed or written to. Give a path or an s3:// URL.")
    name, _, key = url.split("://", 1)[1].partition("/")
    return s3.bucket(name), key.strip("/")
