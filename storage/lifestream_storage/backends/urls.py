"""Object-store URLs. Credentials come from the environment, and from nowhere else."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from lifestream_storage.backends import s3
from lifestream_storage.errors import InputError

if TYPE_CHECKING:
    from obstore.store import ObjectStore


def is_url(location: str) -> bool:
    return "://" in location


def is_http(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def connect(url: str) -> tuple[ObjectStore, str]:
    """The bucket or host that `url` names, and the key within it."""
    from obstore.store import from_url

    parts = urlsplit(url)
    if "@" in parts.netloc:
        raise InputError(
            "A URL must not hold credentials, as it is recorded in the store and in logs. "
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead."
        )
    key = url.split("://", 1)[1].partition("/")[2].strip("/")
    options: dict[str, Any] = {}
    if is_http(url):
        if parts.query:
            raise InputError(
                "A URL must not hold a query (?...): it may be a secret, and the URL is recorded "
                "in the store and in logs. Download the file first, or use an s3:// URL."
            )
        key = unquote(parts.path).strip("/")
        options["retry_config"] = {"max_retries": 3}
        options["client_options"] = {"allow_http": True, "timeout": timedelta(hours=1)}
    elif parts.scheme == "s3":
        return s3.bucket(parts.netloc), key
    elif parts.scheme != "file":
        raise InputError(
            f"{parts.scheme}:// URLs are not supported. Use a path, s3://, https:// or http://."
        )
    return from_url(f"{parts.scheme}://{parts.netloc}", **options), key
