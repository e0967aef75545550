"""The table of formats. A new format is one module in this folder, and one row here."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING, NamedTuple

from lifestream_storage.reading.messages import UnavailableError

if TYPE_CHECKING:
    from lifestream_storage.reading.source import Source


class Format(NamedTuple):
    suffixes: tuple[str, ...]
    reader: str | None
    """The `module:callable` that opens a location. It is imported when first needed."""
    package: str | None = None
    """The package that it needs, if lifestream does not depend on that."""
    marker: str | None = None
    """For a format whose tables are folders of any name, a glob that only such a folder matches."""
    is_searched: bool = True
    """Whether a search of folders takes its files. It does not take .txt, which may be a README."""

    def open(self, location: str) -> Source:
        try:
            return resolve_name(f"{__name__}.{self.reader}")(location)
        except ModuleNotFoundError as error:
            if not self.package:
                raise
            raise UnavailableError(
                f"Reading {location} needs {error.name}. Install it with "
                f"`pip install {self.package}`."
            ) from None


FORMATS = {
    "parquet": Format((".parquet", ".pq"), "parquet:ParquetSource"),
    "text": Format((".csv", ".tsv", ".csv.gz", ".tsv.gz"), "text:TextSource"),
    "spaced text": Format((".txt", ".dat", ".txt.gz"), "text:SpacedTextSource", is_searched=False),
    "Excel": Format((".xlsx",), "excel:ExcelSource", "python-calamine"),
    "JSON Lines": Format((".jsonl", ".ndjson", ".jsonl.gz"), "json_lines:JsonLinesSource"),
    "Arrow": Format((".arrow", ".arrows", ".feather"), "feather:open_feather"),
    "AnnData": Format((".h5ad",), "anndata:open_anndata", "anndata"),
    "npy": Format((".npy",), "npy:open_npy"),
    "npz": Format((".npz",), "npy:open_npz"),
    "zarr": Format((".zarr",), "zarr:open_zarr"),
    "Delta": Format((), "delta:open_delta", "deltalake", marker="_delta_log/*.json"),
    "Hugging Face": Format((), "feather:open_hugging_face", marker="data-00000-of-*.arrow"),
    "Hudi": Format((), None, marker=".hoodie/hoodie.properties"),
    "Iceberg": Format((), None, marker="metadata/[v0][0-9]*.metadata.json"),
}
SUFFIXES = {suffix: name for name, format_ in FORMATS.items() for suffix in format_.suffixes}
