"""NannyML's side of `estimates`. It runs in an environment of its own, as it pins old packages."""

import os
import sys
import warnings
from pathlib import Path

import pandas as pd


def estimates(metric, reference, analysis):
    """CBPE for classes and DLE for numbers, at their defaults, with each state as one chunk."""
    os.environ.update(NML_DISABLE_USAGE_LOGGING="1", NML_DISABLE_USER_ANALYTICS="1")
    import nannyml

    shared = {"y_pred": "prediction", "y_true": "truth"}
    if metric == "r2":
        name, features = "mse", list(reference.filter(regex=r"^x\d"))
        estimator = nannyml.DLE(features, metrics=[name], chunk_number=1, **shared)
    else:
        name, chances = (
            {"auc": "roc_auc"}.get(metric, metric),
            list(reference.filter(regex=r"^p\d")),
        )
        binary = len(chances) == 2
        estimator = nannyml.CBPE(
            metrics=[name],
            y_pred_proba="p1" if binary else dict(enumerate(chances)),
            problem_type="classification_binary" if binary else "classification_multiclass",
            chunk_number=1,
            **shared,
        )
    estimator.fit(reference)
    for state, rows in analysis.groupby("state"):
        result = estimator.estimate(rows.drop(columns="truth").reset_index(drop=True))
        value = result.filter(period="analysis").to_df()[name, "value"].iloc[0]
        yield state, 1 - value if metric == "r2" else value


def main(folder):
    warnings.simplefilter("ignore")
    rows = []
    for path in sorted(folder.glob("*.reference.csv")):
        case = path.name.partition(".")[0]
        reference, analysis = (
            pd.read_csv(folder / f"{case}.{role}.csv", dtype={"state": str})
            for role in ("reference", "analysis")
        )
        try:
            rows += [(case, *own) for own in estimates(case.split("-")[-1], reference, analysis)]
        except Exception as error:  # such as a class that the reference lacks
            print(f"NannyML gave no estimate for {case}: {error}")
    pd.DataFrame(rows, columns=["case", "state", "NannyML"]).to_csv(
        folder / "nannyml.csv", index=False
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
