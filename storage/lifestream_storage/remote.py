"""Object-store URLs. Credentials come from the environment, and from nowhere else."""

from __future__ import annotations

from datetime import timedelta
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from lifestream_storage.errors import InputError

if TYPE_CHECKING:
    from obstore.store import ObjectStore


def is_url(location: str) -> bool:
    return "://" in location


def connect(url: str) -> tuple[ObjectStore, str]:
    """The bucket or host that `url` names, and the key within it."""
    from obstore.store import from_url

    parts = urlsplit(url)
    if "@" in parts.netloc:
        raise InputError(
            "A URL must not hold credentials, as it is recorded in the store and in logs. "
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY instead."
        )
    store = from_url(
        f"{parts.scheme}://{parts.netloc}",
        retry_config={"max_retries": 10, "retry_timeout": timedelta(minutes=3)},
    )
    return store, url.split("://", 1)[1].partition("/")[2].strip("/")
