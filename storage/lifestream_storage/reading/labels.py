"""States, classes and sequences as text."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lifestream_storage.batch import Labels
from lifestream_storage.messages import decodable
from lifestream_storage.reading.formats.arrow import plain
from lifestream_storage.reading.formats.text_cells import MISSING
from lifestream_storage.reading.source import Kind

_WHOLE = re.compile(r"([+-]?[0-9]+)(?:[.,]0*)?")
_ZEROS = re.compile(r"^([+-]?[0-9]+)\.0*$")
_NO_LEVEL = MISSING - {"none", "-"}
_MOST_GUESSED_CLASSES = 32


def to_labels(values: pa.Array, rename: Callable[[str], str] = str) -> Labels:
    """Values as the text that pandas would write to CSV. A missing one has the code -1."""
    values = plain(values)
    if pa.types.is_float16(values.type):
        values = values.cast(pa.float32())
    encoded = pc.dictionary_encode(values, null_encoding="encode")
    distinct = encoded.dictionary
    if pa.types.is_floating(distinct.type):
        texts = ["" if np.isnan(v) else str(v) for v in distinct.to_numpy(zero_copy_only=False)]
    else:
        texts = [_text(value) for value in distinct.to_pylist()]
    names: dict[str, int] = {}
    codes = [names.setdefault(t, len(names)) if t.strip() else -1 for t in map(rename, texts)]
    return Labels(np.array(codes, np.int32)[encoded.indices.to_numpy()], tuple(names))


def _text(value: object) -> str:
    return "" if value is None else decodable(value if isinstance(value, bytes) else str(value))


def constant(name: str, rows: int) -> Labels:
    return Labels(np.zeros(rows, np.int32), (name,))


def lookalikes(names: Iterable[str]) -> tuple[str, str] | None:
    """Two names that may be one, typed with other capitals, spaces or Unicode forms."""
    seen: dict[str, str] = {}
    for name in sorted(names):
        key = unicodedata.normalize("NFKC", name).casefold().strip().rstrip(".")
        if seen.setdefault(key, name) != name:
            return seen[key], name
    return None


def _numeric_class(text: str) -> str:
    """One name for a class that tools write as 1 or 1.0, and none for a missing number."""
    if whole := _WHOLE.fullmatch(text):
        return whole[1]
    return "" if text.lower() in MISSING else text


def _boolean_class(text: str) -> str:
    """One name for a class that tools write as true, True or TRUE."""
    return "" if text.lower() in MISSING else _level(text)


def to_classes(values: pa.Array, kind: Kind, missing: Sequence[float] = ()) -> Labels:
    """Like `to_labels`, but the spellings of one number or truth value are one class."""
    spell = {"number": _numeric_class, "bool": _boolean_class}.get(kind, str)
    codes = {_numeric_class(str(code)) for code in missing}
    return to_labels(values, lambda text: "" if _numeric_class(text) in codes else spell(text))


def _level(text: str) -> str:
    """One name for a level however tools write it. "None" and "-" are levels, and "NA" is a gap."""
    text = text.strip()
    if text.lower() in _NO_LEVEL:
        return ""
    return text.capitalize() if text.lower() in ("true", "false") else _ZEROS.sub(r"\1", text)


def to_levels(values: pa.Array) -> Labels:
    """The levels of a category. A gap has the code -1."""
    return to_labels(values, _level)


def to_keys(values: pa.Array) -> pa.Array:
    """Identifiers as text, in which the float 7.0 is 7 and 007 is itself. An empty one is null."""
    values = plain(values)
    if not (pa.types.is_integer(values.type) or pa.types.is_string(values.type)):
        labels = to_labels(values)
        values = pa.array([*labels.names, ""]).take(labels.codes % (len(labels.names) + 1))
    text = pc.utf8_trim_whitespace(values.cast(pa.string()))
    text = pc.replace_substring_regex(text, _ZEROS.pattern, r"\1")
    return pc.if_else(pc.equal(text, ""), None, text)


def respelt(classes: Labels, known: set[str], numbered: Sequence[str] | None) -> Labels:
    """Classes under the names that are `known`, to which the new ones are added.

    A class may be written as its name or as its number. `numbered` lists the names in the order
    of their numbers, and is False and True by default.
    """
    words = numbered or ("False", "True")
    numbers = [str(i) for i in range(len(words))]
    if any(map(str.isdigit, words)):  # The names 1 to 5 are not the numbers 0 to 4.
        return classes
    as_number = dict(zip(map(str.lower, words), numbers, strict=True))
    as_word = dict(zip(numbers, words, strict=True))
    names: dict[str, int] = {}
    codes = []
    for name in classes.names:
        if name not in known and known.isdisjoint(words) != known.isdisjoint(numbers):
            name = (as_number if known.isdisjoint(words) else as_word).get(name.lower(), name)
        known.add(name)
        codes.append(names.setdefault(name, len(names)))
    return Labels(np.array([*codes, -1], np.int32)[classes.codes], tuple(names))


def guess_target_type(blocks: Iterable[pa.Array]) -> tuple[bool, bool]:
    """Whether some numbers are whole, and whether they are all so few as to be classes."""
    names: set[str] = set()
    for values in blocks:
        names.update(to_labels(values, _numeric_class).names)
        if not (whole := all(map(_WHOLE.fullmatch, names))) or len(names) > _MOST_GUESSED_CLASSES:
            return whole, False
    return bool(names), bool(names)
