"""S3 clients: their credentials, their patience, and what their errors mean."""

from __future__ import annotations

import os
import re
from datetime import timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from lifestream_storage.errors import InputError

if TYPE_CHECKING:
    from obstore.store import S3Store

FIRST_CONTACT = timedelta(seconds=4)
"""How long failures are retried before an endpoint has ever answered. It may be misspelt."""
OUTAGE = timedelta(minutes=4)
"""And after. Retries keep their signature, which may lapse in five."""

# Short of one whole set, obstore would ask the cloud's metadata address for credentials.
_CREDENTIALS = (
    ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"),
    ("AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"),
    ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"),
    ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",),
)
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")

_answered: set[str] = set()


def endpoint() -> str:
    """Empty for AWS itself."""
    return next(filter(None, map(os.environ.get, _ENDPOINTS)), "")


def bucket(name: str, *, retry: bool = True) -> S3Store:
    """A client, set up by the AWS_* variables. With no credentials, its requests are anonymous."""
    variables = frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))
    patience = OUTAGE if endpoint() in _answered else FIRST_CONTACT
    return _client(name, patience if retry else timedelta(0), variables)


def answered() -> None:
    """Note that the endpoint is real, so that later failures are waited out."""
    _answered.add(endpoint())


@lru_cache(maxsize=16)
def _client(name: str, patience: timedelta, variables: object) -> S3Store:
    """obstore reads `variables` itself. They are given so that a change makes a new client."""
    from obstore.store import S3Store

    if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise InputError("An S3 URL begins with a bucket's name, as in s3://bucket/folder.")
    options: dict[str, Any] = {} if _signed() else {"skip_signature": True}
    if url := endpoint():
        if not re.fullmatch(r"https?://[^@?\s]+", url):
            raise InputError(
                "AWS_ENDPOINT_URL must look like https://host:port, and hold no credentials."
            )
        options["endpoint"] = url
    return S3Store(
        name,
        client_options={
            "allow_http": url.startswith("http://"),
            "read_timeout": timedelta(minutes=1),  # a stalled transfer fails, but not a slow one
            "timeout": timedelta(hours=1),
        },
        retry_config={
            "max_retries": 1000,
            "retry_timeout": patience,
            "backoff": {"base": 4, "max_backoff": patience / 24 + timedelta(seconds=0.1)},
        },
        **options,
    )


def _signed() -> bool:
    if any(all(map(os.environ.get, names)) for names in _CREDENTIALS):
        return True
    for names in _CREDENTIALS:
        if given := [name for name in names if os.environ.get(name)]:
            (lacking,) = set(names) - set(given)
            raise InputError(f"{given[0]} is set, but {lacking} is not. Set both, or neither.")
    return False


def code(error: BaseException) -> str:
    """The server's name for an error, or else its HTTP status. Empty if it did not answer."""
    said = str(error)
    found = re.search(r"<Code>(\w+)</Code>", said) or re.search(r"status code: (\d{3})", said)
    return found[1] if found else ""


def explain(error: BaseException) -> str:
    """The cause and its remedy.

    The server's own words are left out, and so must the error be from any traceback: a refusal
    may quote the request, with its key and session token.
    """
    name, said = code(error), str(error)
    server = endpoint() or "AWS"
    if name == "NoSuchBucket":
        return f"there is no such bucket at {server}. Check its name, or create it."
    if name == "RequestTimeTooSkewed":
        return f"this machine's clock is too far from that of {server}. Set it."
    if "Received redirect" in said or name == "AuthorizationHeaderMalformed":
        return "the bucket is in another region. Set AWS_REGION to it."
    if re.search(r"status code: 40[13]", said) or "Token" in name:
        if not _signed():
            return (
                f"{server} needs credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY; "
                "profiles and instance roles are not read."
            )
        return (
            f"{server} refused access ({name}). Check AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY "
            "and any AWS_SESSION_TOKEN, and what they may do in this bucket."
        )
    if name:
        return f"{server} answered {name}."
    causes = re.findall(r'(?:message|kind|error): "?([A-Za-z][\w ]+)', said)
    return (
        f"no usable answer from {server} ({causes[-1] if causes else type(error).__name__}). "
        "Check AWS_ENDPOINT_URL and the network."
    )
