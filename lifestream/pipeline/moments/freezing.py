"""Learning a feature map from a store's rows, and freezing it as the store's basis."""

from __future__ import annotations

from lifestream.core.features.feature_map import FeatureMap
from lifestream.core.settings import Settings
from lifestream.pipeline.context import Context
from lifestream.pipeline.moments.basis import FrozenMap, model_basis, prefilter_width
from lifestream.pipeline.moments.principal_axes import find_prefilter
from lifestream.pipeline.moments.step import gather
from lifestream.pipeline.records import row_status
from lifestream.pipeline.records.row_status import Selection
from lifestream.pipeline.records.schema import columns_of
from lifestream.pipeline.records.tables import BASIS, MOMENTS, BasisRecord
from lifestream_storage.format.catalogue import Catalogue, Change


def learned_basis(
    context: Context,
    catalogue: Catalogue,
    rows: Selection,
    settings: Settings,
    wanted: FrozenMap | None,
) -> FrozenMap | None:
    """`wanted`, which is first learned from these rows if it is not yet stored."""
    if wanted is None or wanted.folder:
        return wanted
    features, basis = FeatureMap(), None
    if axes := prefilter_width(len(columns_of(catalogue)), settings.rank):
        features = find_prefilter(context, catalogue, rows, axes)
        basis = _freeze(context, catalogue, rows, features, None)
    if wanted.space:
        features = features.into(wanted.space, gather(context, catalogue, rows, basis), settings)
        basis = _freeze(context, catalogue, rows, features, wanted.space)
    return basis


def _freeze(
    context: Context, catalogue: Catalogue, rows: Selection, features: FeatureMap, space: str | None
) -> FrozenMap:
    """Make this map the store's basis, and retire the moments in bases that nothing uses."""
    name, width = features.identity, features.width(len(columns_of(catalogue)))
    folder = context.repository.save("bases", features)
    record = BasisRecord(
        name=name, width=width, space=space, version=catalogue.version, folders={"basis": folder}
    )

    def decide(now: Catalogue) -> Change:
        row_status.require_unchanged(catalogue, now, row_status.shards_in(rows))
        model = row_status.current_model(now)
        in_use = model_basis(now, model) if model else None
        keep = (None, name, in_use and in_use.name)
        unused = [key for key, cached in now[MOMENTS].items() if cached.basis not in keep]
        return BASIS.put(record) | now.dropped(MOMENTS, unused)

    context.repository.commit(decide, [folder])
    return FrozenMap(name, folder, width, space)
