"""Each of four hospitals held out, on a table with many gaps: is a patient ill or not?

python -m benchmarks.accuracy.heart FOLDER

FOLDER holds the UCI Heart Disease data as one CSV file for each hospital.
"""

import sys
from pathlib import Path

import pandas as pd
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from lifestream import LIFEClassifier


def scores(folder):
    """Each method's accuracy and AUC in each hospital, learned from the other three."""
    files = {path.stem: pd.read_csv(path) for path in sorted(Path(folder).glob("*.csv"))}
    X = pd.concat(files, names=["site", None]).reset_index("site")
    site, ill, found = X.pop("site"), X.pop("num") > 0, []
    for name in files:
        new = (site == name).to_numpy()
        ours = LIFEClassifier().fit(X[~new], ill[~new], states=site[~new])
        plain, scaled = (
            make_pipeline(
                SimpleImputer(add_indicator=True), scaler, LogisticRegression(max_iter=9999)
            ).fit(X[~new], ill[~new])
            for scaler in (None, StandardScaler())
        )
        for method, chances in {
            "scikit-learn": plain.predict_proba(X[new]),
            "scikit-learn, standardised": scaled.predict_proba(X[new]),
            "lifestream": ours.predict_proba(X[new], site[new]),
            "lifestream, without states": ours.predict_proba(X[new]),
        }.items():
            right = (chances[:, 1] > 0.5) == ill[new]
            found.append((method, name, right.mean(), roc_auc_score(ill[new], chances[:, 1])))
    return pd.DataFrame(found, columns=["method", "hospital", "accuracy", "auc"])


if __name__ == "__main__":
    table = scores(sys.argv[1])
    for metric in "accuracy", "auc":
        wide = table.pivot_table(metric, "method", "hospital")
        print(metric, wide.assign(mean=wide.mean(axis=1)).round(3).to_string(), sep="\n")
