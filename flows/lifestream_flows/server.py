"""The Prefect server that the flows report to."""

from __future__ import annotations

import httpx
from prefect import get_client
from prefect.settings import get_current_settings

from lifestream_storage.errors import StoreError


def require_server() -> None:
    """Fail in one sentence unless the server answers and lets us in."""
    url = get_current_settings().api.url
    where = f"the Prefect server at {httpx.URL(url).copy_with(userinfo=b'')}" if url else ""
    try:
        with get_client(sync_client=True) as client:
            client.read_flows(limit=1)  # unlike the health check, it needs the password
    except httpx.HTTPStatusError as error:
        code = error.response.status_code
        remedy = (
            "Set PREFECT_API_AUTH_STRING to its user:password, or PREFECT_API_KEY."
            if code in (401, 403)
            else "Check PREFECT_API_URL, which usually ends in /api."
        )
        raise StoreError(f"Status {code} from {where or 'Prefect'}. {remedy}") from None
    except (httpx.HTTPError, RuntimeError) as error:
        if not url:
            raise StoreError(
                f"Prefect's temporary server did not start: {error} If its database is from "
                "another version, set PREFECT_HOME to a new folder."
            ) from None
        raise StoreError(
            f"Cannot reach {where}: {error}. Start it, or unset PREFECT_API_URL."
        ) from None
