"""S3 clients: their credentials, their retries, and what their errors mean."""

from __future__ import annotations

import os
import re
import threading
from collections.abc import Iterator
from datetime import timedelta
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from lifestream_storage.errors import InputError, StoreError

if TYPE_CHECKING:
    from botocore.session import Session
    from obstore.store import S3Store

FIRST_CONTACT = timedelta(seconds=4)
"""How long failures are retried before an endpoint has ever answered. It may be misspelt."""
OUTAGE = timedelta(minutes=4)
"""How long they are retried afterwards. A retry keeps its signature, which lasts five minutes."""

_KEYS = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
_ENDPOINTS = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")

_answered: set[str] = set()
_session_lock = threading.Lock()


class Object(NamedTuple):
    key: str
    size: int
    modified: float
    etag: str


def endpoint() -> str:
    """The server's URL, or nothing for AWS itself."""
    url = next(filter(None, map(os.environ.get, _ENDPOINTS)), "") or _profile_endpoint()
    if url and not re.fullmatch(r"https?://[^@?\s]+", url):
        raise InputError(
            "AWS_ENDPOINT_URL must look like https://host:port, and hold no credentials."
        )
    return url


def bucket(name: str, *, retry: bool = True) -> S3Store:
    """A client, set up as AWS's own tools are. With no credentials, its requests are anonymous."""
    return _client(name, _patience() if retry else timedelta(0), _variables())


def objects(name: str, prefix: str) -> Iterator[Object]:
    """The files whose keys start with `prefix`, less that prefix.

    botocore lists them, as obstore takes folder markers for files and fails on a key with `//`.
    """
    from botocore.exceptions import BotoCoreError, ClientError

    pages = _lister(_patience(), _variables()).paginate(Bucket=name, Prefix=prefix)
    try:
        for item in (item for page in pages for item in page.get("Contents", ())):
            if not item["Key"].endswith("/"):
                key, modified = item["Key"].removeprefix(prefix), item["LastModified"].timestamp()
                yield Object(key, item["Size"], modified, item.get("ETag", ""))
    except ClientError as error:  # Worded as obstore's errors are, for `code` and `explain`.
        said, status = error.response["Error"], error.response["ResponseMetadata"]["HTTPStatusCode"]
        raise ConnectionError(f"status code: {status} <Code>{said.get('Code')}</Code>") from None
    except BotoCoreError as error:
        raise ConnectionError(f"kind: {type(error).__name__}") from None


def settings() -> dict[str, str]:
    """The same settings, with the present credentials, for a library that has its own client."""
    found = {"aws_region": _region(), "aws_endpoint": endpoint(), "aws_skip_signature": "true"}
    if credentials := _credentials():
        now = credentials.get_frozen_credentials()
        found |= {"aws_access_key_id": now.access_key, "aws_secret_access_key": now.secret_key}
        found |= {"aws_session_token": now.token, "aws_skip_signature": "false"}
    found["certificate_path"] = _ca_bundle()
    found["aws_allow_http"] = str(endpoint().startswith("http://")).lower()
    return {name: value for name, value in found.items() if value}


def answered() -> None:
    """Note that the endpoint is real, so that later failures are waited out."""
    _answered.add(endpoint())


def _patience() -> timedelta:
    return OUTAGE if endpoint() in _answered else FIRST_CONTACT


def _variables() -> frozenset[tuple[str, str]]:
    """The key of the caches below, so that a change of the environment makes new clients."""
    return frozenset(item for item in os.environ.items() if item[0].startswith("AWS_"))


@lru_cache(maxsize=4)
def _session(variables: object) -> Session:
    """A session whose credentials, if it has any, have been fetched once."""
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    for given, lacking in (_KEYS, _KEYS[::-1]):
        if os.environ.get(given) and not os.environ.get(lacking):
            raise InputError(f"{given} is set, but {lacking} is not. Set both, or neither.")
    session = Session()
    try:
        if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
            session.get_component("credential_provider").remove("iam-role")
        if credentials := session.get_credentials():
            credentials.get_frozen_credentials()
    except (BotoCoreError, ClientError, OSError) as error:
        raise StoreError(f"AWS's credentials cannot be loaded. {error}") from None
    return session


def _profile_endpoint() -> str:
    """The endpoint of the profile or of its `services` section, as botocore resolves it."""
    from botocore.configprovider import ConfiguredEndpointProvider
    from botocore.exceptions import BotoCoreError

    session = _session(_variables())
    if session.get_config_variable("ignore_configured_endpoint_urls"):
        return ""
    try:
        profile = session.get_scoped_config()
        return ConfiguredEndpointProvider(session.full_config, profile, "s3").provide() or ""
    except BotoCoreError as error:
        raise StoreError(f"AWS's settings cannot be loaded. {error}") from None


def _ca_bundle() -> str:
    """The file of certificates that botocore trusts, if the user has named one."""
    path = _session(_variables()).get_config_variable("ca_bundle")
    if not path and Path(default := os.environ.get("REQUESTS_CA_BUNDLE", "")).is_file():
        return default  # botocore's last resort, which may also be a folder
    if path and not (Path(path).is_file() and os.access(path, os.R_OK)):
        raise StoreError(f"AWS's ca_bundle, {path}, is not a file that can be read.")
    return path or ""


def _credentials() -> Any:
    is_anonymous = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() == "true"
    return None if is_anonymous else _session(_variables()).get_credentials()


def _region() -> str:
    default = _session(_variables()).get_config_variable("region") or "us-east-1"
    return os.environ.get("AWS_REGION") or default


@lru_cache(maxsize=4)
def _lister(patience: timedelta, variables: object) -> Any:
    from botocore import UNSIGNED
    from botocore.config import Config

    config = Config(
        signature_version=None if _credentials() else UNSIGNED,
        connect_timeout=5,
        # Its pauses soon average ten seconds.
        retries={"mode": "standard", "total_max_attempts": 3 + patience.seconds // 10},
    )
    with _session_lock:
        client = _session(variables).create_client(
            "s3", _region(), endpoint_url=endpoint() or None, config=config
        )
    return client.get_paginator("list_objects_v2")


@lru_cache(maxsize=16)
def _client(name: str, patience: timedelta, variables: object) -> S3Store:
    from obstore.auth.boto3 import Boto3CredentialProvider
    from obstore.store import S3Store

    if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise InputError("An S3 URL begins with a bucket's name, as in s3://bucket/folder.")
    options: dict[str, Any] = {"region": _region()}
    if _credentials():  # botocore renews those that have under ten minutes left.
        provider = Boto3CredentialProvider(_session(variables), ttl=timedelta(minutes=10))
        options["credential_provider"] = provider
    else:
        options["skip_signature"] = True
    if url := endpoint():
        options["endpoint"] = url
    connection: Any = {
        "allow_http": url.startswith("http://"),
        "read_timeout": timedelta(minutes=1),  # a stalled transfer fails, but not a slow one
        "timeout": timedelta(hours=1),
    }
    if bundle := _ca_bundle():
        connection["root_certificate"] = Path(bundle).read_bytes()
    return S3Store(
        name,
        client_options=connection,
        retry_config={
            "max_retries": 1000,
            "retry_timeout": patience,
            "backoff": {"base": 4, "max_backoff": patience / 24 + timedelta(seconds=0.1)},
        },
        **options,
    )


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
        if not _credentials():
            return (
                f"{server} needs credentials. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or for an EC2 role AWS_EC2_METADATA_DISABLED=false."
            )
        return (
            f"{server} refused access ({name}). Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or the profile or role, and what they may do in this bucket."
        )
    if name:
        return f"{server} answered {name}."
    causes = re.findall(r'(?:message|kind|error): "?([A-Za-z][\w ]+)', said)
    return (
        f"no usable answer from {server} ({causes[-1] if causes else type(error).__name__}). "
        "Check AWS_ENDPOINT_URL and the network."
    )
