"""Refusing a run that cannot succeed, before a server starts or a row is stored."""

from __future__ import annotations

from collections.abc import Sequence

from lifestream.core.errors import DataError
from lifestream.pipeline import schema, standing
from lifestream.pipeline.fit import require_room
from lifestream.service.options import FitOptions, IngestOptions
from lifestream_storage.errors import InputError
from lifestream_storage.reading import Table
from lifestream_storage.repository import Repository
from lifestream_storage.roles import Roles


def resolved_roles(repository: Repository, options: IngestOptions) -> Roles:
    stored = schema.stored_roles(repository.read(may_be_new=True))
    return schema.resolve(stored, options.roles(), stateless=options.no_state)


def preflight(
    repository: Repository, files: Sequence[str], ingest: IngestOptions, fit: FitOptions
) -> None:
    """Reads the start of the first file, and only if the run is to end in a fit."""
    roles = resolved_roles(repository, ingest)
    if standing.current_model(repository.read(may_be_new=True)):
        return
    if fit.conditional and not roles.target:
        raise DataError(
            "A conditional fit needs a target. Add --target COLUMN, or leave --conditional out."
        )
    if roles.features is None:
        try:
            roles = Table(
                files[0], roles, drop_nonfinite=ingest.drop_nonfinite, decimal=ingest.decimal
            ).roles
        except InputError:
            if len(files) == 1:
                raise
            return  # the ingest names every bad file, and keeps the good ones
    require_room(fit.settings(), len(roles.features or ()))
