"""Predictions for each file that the inbox has taken in.

The store's table "predicted" remembers the version of each file that has its predictions, so that
a pass that is killed leaves the rest to the next.
"""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path

from lifestream.pipeline.context import Context
from lifestream.pipeline.outputs.options import PredictOptions
from lifestream.pipeline.outputs.predict import predict
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.tables import LABEL_FILES, MODELS
from lifestream.service import logs
from lifestream.service.config import Config
from lifestream.service.config_messages import as_keys, without_values
from lifestream.service.inbox import Arrival, list_inbox
from lifestream.service.tables import INBOX, PREDICTED, Taken
from lifestream_storage.backends.urls import is_url
from lifestream_storage.errors import InputError
from lifestream_storage.format.catalogue import Catalogue


def due(catalogue: Catalogue, config: Config) -> list[Arrival]:
    """The files that await their predictions. None does while there is no predictor."""
    number = row_status.current_model(catalogue)
    if not (config.predictions and number and "predictor" in catalogue[MODELS][number].folders):
        return []
    taken, predicted = catalogue[INBOX], catalogue[PREDICTED]
    return [
        one
        for one in list_inbox(config.inbox.path)[0]
        if taken.get(one.location) == Taken(one.token) != predicted.get(one.location)
        and one.location not in catalogue[LABEL_FILES]
    ]


def write(context: Context, config: Config) -> list[str]:
    """Predict the files that are due, by the current model. Gives a sentence on each refusal.

    A file that is refused is not tried again until it changes.
    """
    if not (wanted := config.predictions):
        return []
    known = asdict(PredictOptions())
    options = {name: value for name, value in vars(config.ingest).items() if name in known}
    problems = []
    for arrival in due(context.repository.read(may_be_new=True), config):
        path = f"{wanted.path}/{arrival.name.replace('{name}', 'name')}.{wanted.format}"
        if not is_url(path):
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        try:
            done = predict(context, arrival.location, to=path, **options)
        except InputError as error:
            reason = without_values(str(error), arrival.location)
            problems.append(f"No predictions for {arrival.name}: {reason}")
        else:
            message = " ".join([f"Wrote {path}.", *map(as_keys, done.notes)])
            logs.info("predictions", message, file=arrival.location, path=path, model=done.model)
        context.repository.commit(PREDICTED.put(arrival.location, Taken(arrival.token)))
    return problems
