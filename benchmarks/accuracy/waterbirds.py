"""Waterbirds (Sagawa et al. 2019): average and worst-group accuracy on ResNet-18 features.

The folder holds the pictures and a `metadata.csv` with `img_filename`, `y`, `place` and `split`
(0 to learn from, 1 to validate, 2 to test). The background, `place`, is the state.
Logistic regression weighs the two classes equally.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA

from benchmarks.accuracy.methods import Map, fit_baselines, logistic
from benchmarks.accuracy.reporting import FIRST_SEED, Table, running
from benchmarks.accuracy.waterbirds_standin import compose, thumbnails
from lifestream import Store
from lifestream.core.arrays import Array, Rows

NETWORK = "resnet18.a1_in1k"
BATCH = 32
LEARN, VALIDATE, TEST = 0, 1, 2
DROPPED = (1, 2, 4, 8, 16, 32, 64)
"""The numbers of directions to drop among which validation chooses."""


def read_metadata(folder: Path) -> pd.DataFrame:
    path = folder / "metadata.csv"
    if not path.is_file():
        raise SystemExit(f"{folder} has no metadata.csv. Give the data set's own folder.")
    metadata = pd.read_csv(path)
    if missing := {"img_filename", "y", "place", "split"} - set(metadata):
        raise SystemExit(f"{path} lacks the columns {sorted(missing)}.")
    cells = set(metadata[["split", "y", "place"]].itertuples(index=False, name=None))
    if cells != set(np.ndindex(3, 2, 2)):
        raise SystemExit(f"Splits 0, 1 and 2 of {path} must each have y 0 and 1 in places 0 and 1.")
    for name in metadata.img_filename:
        if not (folder / name).is_file():
            raise SystemExit(f"{path} lists {name}, which is not in {folder}.")
    return metadata


def resnet_features(paths: list[Path]) -> Rows:
    """The pooled last layer. The weights come from the Hugging Face hub on first use."""
    import timm
    import torch
    from PIL import Image

    network = timm.create_model(NETWORK, pretrained=True, num_classes=0).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    parts = []
    with torch.inference_mode():
        for start in range(0, len(paths), BATCH):
            batch = [prepare(Image.open(p).convert("RGB")) for p in paths[start : start + BATCH]]
            parts.append(network(torch.stack(batch)).numpy())
    return np.concatenate(parts)


def life_features(X: Rows, metadata: pd.DataFrame, rank: int, work: Path) -> tuple[Rows, int]:
    """All `rank` features of every picture, least dependent first; and the k that LIFE chose."""
    frame = pd.DataFrame(X).add_prefix("x").assign(y=metadata.y, place=metadata.place)
    frame[metadata.split == LEARN].to_parquet(work / "learn.parquet", index=False)
    frame.to_parquet(work / "all.parquet", index=False)
    with Store(work / "store") as store:
        store.ingest(work / "learn.parquet", state_column="place", target="y", target_type="class")
        k = store.fit("independent", rank=rank).k
        store.fit(rank, rank=rank, whiten=True)
        store.transform(work / "all.parquet", to=work / "features.npy")
    return np.load(work / "features.npy"), k


def group_accuracies(guesses: Rows, rows: pd.DataFrame) -> Array:
    """In percent, by label and then place."""
    return 100 * (rows.y == guesses).groupby([rows.y, rows.place]).mean().to_numpy()


def compare(X: Rows, metadata: pd.DataFrame, rank: int, work: Path) -> Table:
    learn, validate, test = (metadata[metadata.split == s] for s in (LEARN, VALIDATE, TEST))
    y, place = learn.y.to_numpy(), learn.place.to_numpy()
    features, automatic = life_features(X, metadata, rank, work)

    def keeping(k: int) -> Map:
        return logistic(features[learn.index], y, lambda rows: rows[:, :k], balanced=True)

    chosen = max(
        (rank - dropped for dropped in DROPPED if dropped < rank),
        key=lambda k: group_accuracies(keeping(k)(features[validate.index]), validate).min(),
    )
    guesses = {
        f"LIFE, independent k = {automatic}": keeping(automatic)(features[test.index]),
        f"LIFE, k = {chosen} by validation": keeping(chosen)(features[test.index]),
    }
    Z = PCA(rank, svd_solver="covariance_eigh").fit(X[learn.index]).transform(X)
    for name, predict in fit_baselines(Z[learn.index], y, place, rank - 1, balanced=True).items():
        guesses[name] = predict(Z[test.index])

    # Published averages weigh the test's groups by their shares of the learning rows.
    shares = learn.groupby(["y", "place"]).size().to_numpy() / len(learn)
    table = Table("Test accuracy, %")
    for name, guess in guesses.items():
        groups = group_accuracies(guess, test)
        table.add(name, "average, groups as in learning", shares @ groups)
        table.add(name, "average", 100 * np.mean(guess == test.y))
        table.add(name, "worst group", groups.min())
    return table


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path, help="the data set's folder")
    source.add_argument("--stand-in", action="store_true", help="draw pictures in that layout")
    source.add_argument("--quick", action="store_true", help="a few of those, and no network")
    options = parser.parse_args(arguments)
    with TemporaryDirectory() as temporary:
        work, folder = Path(temporary), options.data
        if folder is None:
            print("These are drawn pictures. The figures are not a result on Waterbirds.\n")
            rows, side = (200, 32) if options.quick else (2400, 224)
            compose(folder := work / "pictures", rows, side, FIRST_SEED)
        metadata = read_metadata(folder)
        paths = [folder / name for name in metadata.img_filename]
        X = thumbnails(paths) if options.quick else resnet_features(paths)
        with running("concept_erasure"):
            print(compare(X, metadata, 8 if options.quick else 128, work))


if __name__ == "__main__":
    main()
