"""Tables that are refused by name, as their Parquet files include rows that were deleted."""

from functools import partial
from typing import NoReturn

from lifestream_storage.errors import InputError


def _refuse(kind: str, location: str) -> NoReturn:
    raise InputError(
        f"{location} is {kind} table, which lifestream does not read. Its files may hold deleted "
        "rows, so export the table itself as Parquet, to another folder."
    )


hudi = partial(_refuse, "a Hudi")
iceberg = partial(_refuse, "an Iceberg")
