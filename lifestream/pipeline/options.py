"""The options of the steps over a store. A field here is an option of every interface.

The commands build their help from this module, so it imports nothing that is slow to load.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, ClassVar, Literal

from lifestream.adapt.prediction.settings import PredictorSettings
from lifestream.core.options import Options, option
from lifestream.core.settings import MODEL, Settings
from lifestream.hmm.settings import Settings as HMMSettings
from lifestream_storage.errors import InputError
from lifestream_storage.messages import Message, Option
from lifestream_storage.roles import Roles, StateFrom

_STATE, _COLUMNS, _READING, _KNOWN = "The state", "Other columns", "Reading", "Rows already known"
_ROWS, _ORDER = "What it learns from", "The order of rows"


@dataclass(kw_only=True)
class StepOptions(Options):
    refusal: ClassVar[type[ValueError]] = InputError


@dataclass(kw_only=True)
class ParseOptions(StepOptions):
    """The options that say how cells become numbers."""

    drop_nonfinite: bool = option(
        False,
        "Drop and count rows with a gap or an infinite value. By default gaps are kept.",
        None,
        _READING,
    )
    decimal: Literal[".", ","] | None = option(
        None, "The decimal mark of text files, if their numbers do not show it.", "MARK", _READING
    )

    def roles(self) -> Roles:
        """Those of these options that say what the columns are for."""
        names = {role.name for role in fields(Roles)}
        roles = Roles(**{name: value for name, value in vars(self).items() if name in names})
        columns = roles.state_columns
        return replace(
            roles, state_column=columns if len(columns) > 1 else next(iter(columns), None)
        )


@dataclass(kw_only=True)
class ReadOptions(ParseOptions):
    """The options for reading users' files: parsing, and the columns' roles."""

    state_column: str | Sequence[str] | None = option(
        None,
        "The column, or key=value folder, that holds the state. Several are crossed.",
        "COLUMN",
        _STATE,
    )
    state: str | None = option(None, "One state for every row.", "NAME", _STATE)
    state_from: StateFrom | None = option(
        None, "The state is the file's name, or a period of the time column.", None, _STATE
    )
    unit_column: str | None = option(
        None,
        "The machine that a row comes from, beside states such as days. Each has its own normal.",
        "COLUMN",
        _STATE,
    )
    target: str | Sequence[str] = option(
        (), "The column to predict, or several numeric ones.", "COLUMN", _COLUMNS
    )
    target_type: Literal["class", "numeric"] | None = option(
        None, "What the target holds. By default, judged by its values.", None, _COLUMNS
    )
    time_column: str | None = option(None, "When each row was taken.", "COLUMN", _COLUMNS)
    date_format: str | None = option(
        None,
        "How times are written, such as %d/%m/%Y, or serial for a spreadsheet's day numbers.",
        "FORMAT",
        _COLUMNS,
    )
    include: str | Sequence[str] = option(
        (),
        "Only these columns can be features: names, or patterns with * and ?.",
        "PATTERN",
        _COLUMNS,
    )
    exclude: str | Sequence[str] = option(
        (), "Columns to leave out: names or patterns.", "PATTERN", _COLUMNS
    )
    categorical: str | Sequence[str] = option(
        (),
        "Columns whose values are codes, and not quantities: names or patterns.",
        "PATTERN",
        _COLUMNS,
    )
    roles_from: str | None = option(
        None,
        "A second file, such as a sample sheet, which holds the state or other roles' columns. "
        "{name} stands for each input's name.",
        "FILE",
        _COLUMNS,
    )
    key_column: str | None = option(
        None,
        "What identifies a row. It is stored, and joins the second file, in which case it is "
        "found by default.",
        "COLUMN",
        _COLUMNS,
    )
    missing_values: Sequence[float] = option(
        (), "Numbers that stand for a missing value, such as -999.", "NUMBER", _READING
    )
    drop_unlabelled: bool = option(
        False,
        "Drop and count rows that lack the target, rather than keep them for later labels.",
        None,
        _READING,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(name.strip() for name in self.target):
            raise InputError(Message(Option("target"), " is empty. Name a column, or omit it."))


@dataclass(kw_only=True)
class IngestOptions(ReadOptions):
    """The options of `ingest`: reading, and what to do about rows that the store already has."""

    no_state: bool = option(False, "The state is hidden: see `lifestream hmm`.", None, _STATE)
    prediction_column: str | Sequence[str] = option(
        (),
        "Your own model's outputs, for checks to watch: labels, probabilities or numbers.",
        "COLUMN",
        _COLUMNS,
    )
    sequence_column: str | None = option(
        None, "The series that each row belongs to.", "COLUMN", _COLUMNS
    )
    changed: Literal["refuse", "replace", "add"] = option(
        "refuse",
        'What a known path with other rows means: they "replace" its last delivery, or "add" to '
        "it. A file that has only grown needs neither.",
        None,
        _KNOWN,
        flags=(),
        switches={
            "--replace": ("replace", "A changed file replaces its last delivery."),
            "--add": ("add", "A changed file adds to its earlier rows."),
        },
    )
    allow_duplicate: bool = option(
        False,
        "Take an input that overlaps stored rows, or gives them other states or targets.",
        None,
        _KNOWN,
    )
    keep_rows: bool = option(
        True,
        "If False, only each state's moments are stored. They are enough for `fit` and `check`.",
        None,
        _READING,
        flags=(),
        switches={"--no-rows": (False, "Store only moments: enough for `fit` and `check`.")},
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.no_state and not self.keep_rows:
            both = Option("keep_rows", False), " cannot go with ", Option("no_state", True)
            raise InputError(Message("Moments are kept by state, so ", *both, "."))


@dataclass(kw_only=True)
class ModelOptions(Settings, StepOptions):
    """What decides a store's features: LIFE's settings, and how older states fade."""

    window: int | None = option(
        None,
        "Learn from only this many states: those that were most recently added to.",
        "N",
        _ROWS,
        least=2,
    )
    half_life: float | None = option(
        None, "Halve a state's weight for every so many newer states.", "N", _ROWS, above=0
    )

    def keywords(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        return {f.name: v for f in fields(self) if (v := getattr(self, f.name)) != f.default}


@dataclass(kw_only=True)
class FitOptions(PredictorSettings, ModelOptions):
    """The options that stay the same from one fit of a store to the next."""


@dataclass(kw_only=True)
class TrainingOptions(ModelOptions):
    """A model's options, and the states to learn from."""

    states: Sequence[str] | None = option(
        None,
        "Learn from these states only. The others are then left for `check`.",
        "NAME,NAME",
        _ROWS,
        flags=("--states", "--state"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.states is not None and self.window is not None:
            raise InputError(
                Message("Give ", Option("states"), " or ", Option("window"), ", but not both.")
            )


@dataclass(kw_only=True)
class FitRequest(FitOptions, TrainingOptions):
    """All the options of `fit`, including those that hold for one call only."""

    accept: Sequence[str] = option(
        (),
        "States whose drifted rows are to be learned. Otherwise such rows are left out.",
        "STATE",
        _ROWS,
    )
    checked_only: bool = option(
        False, "Learn only those new rows that a check found harmless.", None, _ROWS
    )
    new_basis: bool = option(
        False, "For wide rows, find the prefilter afresh, which reads all rows again.", None, MODEL
    )
    promote: bool = option(
        True, "Make the new model the current one.", flags=("--promote/--no-promote",)
    )


@dataclass(kw_only=True)
class HMMOptions(HMMSettings):
    """The settings of a hidden Markov model, and how a store's rows form its series."""

    sequence_from: Literal["column", "file", "state"] | None = option(
        None,
        "What tells separate series apart: the store's sequence column if it has one, the file, "
        "or the state given at ingest. Later fits remember it.",
        None,
        _ORDER,
    )
    max_gap: float | None = option(
        None,
        "The series starts afresh after a longer step in time, in seconds for dates. By default "
        "it is found from the usual step. Later fits remember it.",
        "STEP",
        _ORDER,
        above=0,
    )
    recount: bool = option(
        False,
        "Place the cells afresh and count every row again, as when the range has grown.",
        None,
        MODEL,
    )


@dataclass(kw_only=True)
class Resources(StepOptions):
    """How much of a machine to use."""

    workers: int | None = option(
        None, "Threads on this machine. By default, one for each core.", "N", "Computing", least=1
    )
    memory: int | str | None = option(
        None, "The most that any one process may use, such as 2GB.", "SIZE", "Computing"
    )


@dataclass(kw_only=True)
class Computing(Resources):
    """The resources and the precision of the steps that may form moments."""

    precision: Literal["auto", "float32", "float64"] = option(
        "auto",
        'The type of the matrix products. "auto" takes float32 only where it is accurate enough.',
        None,
        "Precision",
    )
