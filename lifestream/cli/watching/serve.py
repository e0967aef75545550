"""`lifestream serve`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from lifestream.cli import show
from lifestream_storage.errors import InputError


def serve(
    config: Annotated[str, typer.Argument(metavar="CONFIG", help="A TOML file.")],
    once: Annotated[
        bool, typer.Option("--once", help="Make one pass and exit, with 3 for a new finding.")
    ] = False,
    validate: Annotated[
        bool, typer.Option("--validate", help="Only check the file, its store and its inbox.")
    ] = False,
    json: Annotated[
        bool, typer.Option("--json", help="With --once, print the pass as one JSON object.")
    ] = False,
) -> None:
    """Watch an inbox on a schedule: ingest, check, alert, and refit by policy.

    The least that CONFIG holds is `store = "store"`, `inbox.path = "inbox"` and
    `ingest.state_column = "site"`. It uses the Prefect server in PREFECT_API_URL, or else starts
    one on loopback and stops it on exit.
    """
    from lifestream.service.config import load
    from lifestream.service.preflight import preflight_config

    if once and validate:
        raise InputError("Give --once or --validate, but not both.")
    if json and not once:
        raise InputError('--json needs --once. For logs in JSON, set format = "json" in [logs].')
    settings, path = load(config), Path(config).expanduser().absolute()
    preflight_config(settings)

    from lifestream_flows import serving

    serving.prefect_schedule(settings.schedule)
    if validate:
        show.line(f"{config} is valid: files in {settings.inbox.path} go to {settings.store}.")
    elif once:
        done = serving.once(path)
        if json:
            show.as_json(done.to_dict())
        raise typer.Exit(done.exit_status)
    else:
        serving.serve(path, settings)
