"""Summary files, which carry a site's moments to a store.

In this .npz file, the array "lifestream" holds a checksummed JSON header. For state `i` of
the header, "i.counts", "i.means" and "i.scatter" (the upper triangle, row by row) follow.
"""

from __future__ import annotations

import io
import mmap
import re
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from google_crc32c import value as crc32c

from lifestream.core.indicators import Indicator
from lifestream.core.moments import Moments
from lifestream.core.states import Summary
from lifestream.core.wording import listed
from lifestream.pipeline.ingest.staging import Staged
from lifestream.pipeline.ingest.without_rows import save_summaries
from lifestream.pipeline.new_folders import discarded_on_error
from lifestream_storage.backends.opening import write_file
from lifestream_storage.errors import DamagedStoreError, InputError, StoreError
from lifestream_storage.format import codec
from lifestream_storage.format.documents import encode, verified, with_checksum
from lifestream_storage.format.repository import Repository
from lifestream_storage.format.shards import Shard
from lifestream_storage.messages import Message, Option
from lifestream_storage.reading.files import File
from lifestream_storage.reading.locations import split_name
from lifestream_storage.reading.messages import UnavailableError, reading
from lifestream_storage.roles import Roles, loose, matching

SUFFIX = ".moments.npz"
_FORMAT = 1
"""The oldest store format whose readers understand these files."""
_FORMAT_WITH_INDICATORS = 2
_HEADER = "lifestream"
_NUMBERED = re.compile(r"(x|.*_)[0-9]+")
_SHARD_FIELDS = "dtype", "contents", "dropped"


def write_summary_file(
    location: str,
    roles: Roles,
    shard: Shard,
    plain: Sequence[str],
    states: Iterator[tuple[str, Moments]],
) -> int:
    """Write the states' moments, one state at a time, and return the file's size.

    `plain` is as in `Staged`.
    """
    header = {name: getattr(shard, name) for name in _SHARD_FIELDS}
    header |= {"format": _FORMAT, "roles": asdict(roles), "plain": plain, "states": []}
    with tempfile.TemporaryFile() as file:
        with zipfile.ZipFile(file, "w") as archive:

            def put(name: str, array: Any) -> int:
                np.save(data := io.BytesIO(), array, allow_pickle=False)
                archive.writestr(zipfile.ZipInfo(f"{name}.npy"), data.getvalue())
                return crc32c(data.getvalue())

            for i, (state, moments) in enumerate(states):
                upper = moments.scatter[_upper(len(moments.scatter))]
                arrays = {"counts": moments.counts, "means": moments.means, "scatter": upper}
                sums = {part: put(f"{i}.{part}", array) for part, array in arrays.items()}
                about = {"name": state, "rows": round(moments.count), "checksums": sums}
                if moments.indicators:
                    header["format"] = _FORMAT_WITH_INDICATORS
                header["states"].append(about | {"moments": codec.to_json(moments)})
            put(_HEADER, np.frombuffer(encode(with_checksum(header)), np.uint8))
        file.flush()
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            write_file(location, data)
            return len(data)


def is_summary_file(source: object) -> bool:
    """Whether `summarize` made it, going by its name or, if it was renamed, by its header."""
    if not isinstance(source, str) or split_name(source)[1] != "npz":
        return False
    if source.lower().endswith(SUFFIX):
        return True
    with suppress(InputError), _opened(source) as archive:  # the reader will say what is wrong
        return f"{_HEADER}.npy" in archive.namelist()
    return False


def stage_summary_file(repository: Repository, wanted: Roles, source: str) -> Staged:
    """Copy the moments into new folders, with their columns in the store's order."""
    folders: dict[str, str] = {}
    with _opened(source) as archive, discarded_on_error(repository, folders):
        with _readable(source):
            header = _header(source, _array(archive.read(f"{_HEADER}.npy")).tobytes())
            roles, states = codec.from_json(Roles, header["roles"]), header["states"]
            counts = {state["name"]: state["rows"] for state in states}
            kept = {name: header[name] for name in _SHARD_FIELDS}
        offered = roles.features or ()
        left_out = {name for pattern in wanted.exclude for name in matching(pattern, offered)}
        features = wanted.features or tuple(name for name in offered if name not in left_out)
        order = _order(source, offered, features)
        if wanted.state is not None and list(counts) != [wanted.state]:
            raise InputError(
                Message(
                    f"{source} keeps the states that it was summarised with, "
                    f"{listed(counts)}. Leave ",
                    Option("state"),
                    " out, or summarise the files again.",
                )
            )
        for i, state in enumerate(states):
            with _readable(source):
                moments = _reordered(_moments(archive, i, state), order)
            save_summaries(repository, folders, [(state["name"], Summary(moments))])
    shard = Shard(sum(counts.values()), counts, bool(roles.target), folders=folders, **kept)
    classes = sorted({name for state in states for name in state["moments"]["classes"]})
    if wanted.features is not None:  # the site's other columns are nothing to this store
        roles = replace(roles, exclude=(), include=(), state_column=None, state_from=None)
        roles = replace(roles, time_column=None, sequence_column=None, date_format=None)
        roles = replace(roles, prediction_column=(), key_column=None, missing_values=())
    named = {
        name: None if i is None else offered[i] for name, i in zip(features, order, strict=True)
    }
    roles = replace(
        roles,
        features=features,
        categorical=tuple(name for name in features if named[name] in roles.categorical),
        blank=tuple(name for name in features if named[name] in (None, *roles.blank)),
    )
    notes = []
    if missing := [name for name in features if named[name] is None]:
        notes.append(f"{source}: lacks {listed(missing)}, taken as missing in every row.")
    if added := sorted({*offered} - left_out - {*named.values()}):
        notes.append(f"{source}: passed over {listed(added)}, not among the store's features.")
    return Staged(shard, roles, classes, notes, plain=header.get("plain", ()))


def _header(source: str, data: bytes) -> dict[str, Any]:
    try:
        return verified(source, data)
    except DamagedStoreError:
        raise
    except StoreError as error:  # a newer format
        raise InputError(str(error)) from None


def _order(source: str, offered: Sequence[str], features: Sequence[str]) -> list[int | None]:
    """Where each of the store's features lies among the summary's, if it does."""
    exact = {name: i for i, name in enumerate(offered)}
    alike = {loose(name): i for i, name in enumerate(offered) if name not in features}
    order = [exact[name] if name in exact else alike.pop(loose(name), None) for name in features]
    missing = [name for name, i in zip(features, order, strict=True) if i is None]
    unmatched = [*missing, *(offered[i] for i in {*range(len(offered))} - {*order})]
    numbered = list(filter(_NUMBERED.fullmatch, unmatched))
    if 2 * len(missing) > len(features) or numbered:  # such as an embedding of another width
        raise InputError(
            f"{source} has other features than the store: see {listed(unmatched)}. "
            "Summarise the files again with the store's columns."
        )
    return order


def _reordered(moments: Moments, order: Sequence[int | None]) -> Moments:
    """With the store's columns. One that the summary lacks is a gap in every row."""
    place = {old: new for new, old in enumerate(order) if old is not None}
    moved = {
        replace(one, column=place[one.column]): old
        for old, one in enumerate(moments.indicators, moments.n_columns)
        if one.column in place
    }
    indicators = (*moved, *(Indicator(new) for new, old in enumerate(order) if old is None))
    entries = [(new, old, 1.0) for old, new in place.items()]
    entries += [(new, old, 1.0) for new, old in enumerate(moved.values(), len(order))]
    moments = moments.mapped(entries, len(order) + len(indicators))
    moments.means[:, len(order) + len(moved) : moments.n_features] = 1
    return replace(moments, indicators=indicators)


def _moments(archive: zipfile.ZipFile, index: int, state: Mapping[str, Any]) -> Moments:
    arrays = {}
    for part in ("counts", "means", "scatter"):
        data = archive.read(f"{index}.{part}.npy")
        if crc32c(data) != state["checksums"][part]:
            raise ValueError("an array does not match its checksum")
        arrays[part] = _array(data)
    size = arrays["means"].shape[1]
    scatter, upper = np.empty((size, size)), _upper(size)
    scatter[upper] = scatter.T[upper] = arrays["scatter"]
    arrays["scatter"] = scatter
    return codec.from_json(Moments, state["moments"] | arrays)


def _upper(size: int) -> Any:
    return np.tri(size, dtype=bool).T


def _array(data: bytes) -> Any:
    return np.load(io.BytesIO(data), allow_pickle=False)


@contextmanager
def _opened(source: str) -> Iterator[zipfile.ZipFile]:
    with reading(source):
        file = File(source)
        stream = file.open()
    with stream:
        with _readable(source):
            archive = zipfile.ZipFile(stream)
        yield archive


@contextmanager
def _readable(source: str) -> Iterator[None]:
    try:
        with reading(source):
            yield
    except InputError as error:
        if isinstance(error, UnavailableError) or error.__cause__ is None:
            raise
        raise InputError(
            f"{source} is cut short, damaged, or not made by `lifestream summarize`. Copy it "
            "again, or summarise the files again."
        ) from error
