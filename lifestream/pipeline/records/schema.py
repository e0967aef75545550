"""The columns of a store and their roles, which later calls need not repeat."""

from __future__ import annotations

from dataclasses import replace

from lifestream.core.wording import listed
from lifestream.pipeline.records.tables import ROLES, RolesRecord
from lifestream_storage.errors import ConflictError, InputError
from lifestream_storage.format.catalogue import Catalogue, Change
from lifestream_storage.messages import Message, Option
from lifestream_storage.roles import Roles


def stored_roles(catalogue: Catalogue) -> Roles | None:
    record = catalogue[ROLES]
    return Roles(**vars(record)) if record else None


def roles_of(catalogue: Catalogue) -> Roles:
    roles = stored_roles(catalogue)
    if roles is None:
        raise InputError("The store is empty. Add files with `ingest`.")
    return roles


def columns_of(catalogue: Catalogue) -> tuple[str, ...]:
    """The feature columns, in order."""
    return roles_of(catalogue).features or ()


def resolve(stored: Roles | None, given: Roles, *, stateless: bool) -> Roles:
    """The roles by which to read new files: what is given, and the store's for the rest."""
    roles = given if stored is None else _overlay(stored, given, stateless)
    roles.check()
    if stateless and names_state(given):
        raise InputError(
            Message(
                Option("no_state", True),
                " contradicts ",
                Option("state_column"),
                ", ",
                Option("state"),
                " and ",
                Option("state_from"),
                ".",
            )
        )
    if not stateless and not names_state(roles):
        raise InputError(
            Message(
                "Say where each row's state comes from: ",
                Option("state_column"),
                ", ",
                Option("state"),
                " or ",
                Option("state_from", "filename"),
                ". If the state is hidden, pass ",
                Option("no_state", True),
                ".",
            )
        )
    return roles


def remember(catalogue: Catalogue, read: Roles) -> Change:
    """The change that records how a file was read. Refuses a file that does not fit the store."""
    stored, roles = stored_roles(catalogue), replace(read, state=None)
    if stored is not None:
        if read.features != stored.features:  # two writers raced to begin the store
            raise ConflictError("The store was just begun with other columns.")
        roles = _overlay(stored, roles, stateless=False)
        if names_state(stored):
            # One odd file does not change how the usual ones are read.
            exclude = tuple(name for name in roles.exclude if name != stored.state_column)
            ways = {"state_column": stored.state_column, "state_from": stored.state_from}
            roles = replace(roles, exclude=exclude, **ways)  # type: ignore[arg-type]
    return {} if roles == stored else ROLES.put(RolesRecord(**vars(roles)))


def names_state(roles: Roles) -> bool:
    return (roles.state_column, roles.state, roles.state_from) != (None, None, None)


def _overlay(stored: Roles, given: Roles, stateless: bool) -> Roles:
    if given.target and stored.target and _loose(given.target) != _loose(stored.target):
        raise InputError(
            Message(
                f"The store's target is {listed(stored.target)}, not "
                f"{listed(given.target)}. Leave ",
                Option("target"),
                " out, or use a new store.",
            )
        )
    if given.target_type and stored.target_type not in (None, given.target_type):
        raise InputError(
            Message(
                f"The store's target is of type {stored.target_type}, not "
                f"{given.target_type}. Leave ",
                Option("target_type"),
                " out, or use a new store.",
            )
        )
    state = given if stateless or names_state(given) else stored
    unused = [stored.state_column] if stored.state_column not in (None, state.state_column) else []
    return Roles(
        state_column=state.state_column,
        state=state.state,
        state_from=state.state_from,
        target=stored.target or given.target,
        target_type=stored.target_type or given.target_type,
        time_column=given.time_column or stored.time_column,
        sequence_column=given.sequence_column or stored.sequence_column,
        exclude=tuple(dict.fromkeys([*stored.exclude, *given.exclude, *filter(None, unused)])),
        features=stored.features,
    )


def _loose(names: tuple[str, ...]) -> list[str]:
    return [name.strip().casefold() for name in names]
