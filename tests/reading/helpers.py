from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from lifestream.pipeline.spelling import as_flag
from lifestream_storage.batch import Labels
from lifestream_storage.errors import InputError
from lifestream_storage.messages import worded
from lifestream_storage.reading import Table
from lifestream_storage.roles import Roles

_OPTIONS = ("drop_nonfinite", "carry", "features_only", "decimal", "block_bytes")


def read(source, **settings):
    """A whole table, with its labels as lists of text."""
    options = {name: settings.pop(name) for name in _OPTIONS if name in settings}
    table = Table(source, Roles(**settings), **options)
    batches = list(table.batches())
    assert all(len(batch) and batch.features.flags.c_contiguous for batch in batches)
    assert len({batch.features.dtype for batch in batches}) == 1

    def join(part):
        pieces = [getattr(batch, part) for batch in batches]
        if isinstance(pieces[0], Labels):
            return [piece.names[code] for piece in pieces for code in piece.codes]
        return None if pieces[0] is None else np.concatenate(pieces)

    return SimpleNamespace(
        **{part: join(part) for part in ("features", "state", "target", "time", "sequence")},
        names=table.roles.features,
        roles=table.roles,
        notes=" ".join(worded(note, as_flag) for note in table.notes),
        dropped=table.dropped,
        batches=batches,
    )


def refusal(source, **settings):
    """The message, as a command would word it."""
    with pytest.raises(InputError) as caught:
        read(source, **settings)
    return worded(str(caught.value), as_flag)


def mentions(message, *parts):
    absent = [part for part in parts if part not in message]
    assert not absent, f"{absent} not in: {message}"


def sites(names="pqr", rows=60, seed=0):
    """Three features, of which the last has another mean at each site."""
    values = np.random.default_rng(seed).normal(size=(len(names) * rows, 3))
    values[:, 2] += np.repeat(range(len(names)), rows)
    return pd.DataFrame(values, columns=list("abc")).assign(site=np.repeat(list(names), rows))
