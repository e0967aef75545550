"""One whole job, to be run in different places and compared."""

import io
from dataclasses import dataclass

import numpy as np
import pandas as pd


def write_inputs(folder, files=6, rows=2000, features=8):
    """Sites that differ in two directions, and a later site whose scale has changed in all."""
    folder.mkdir(parents=True)
    generator = np.random.default_rng(0)
    mixing = generator.normal(size=(features, features))
    for i in range(files + 1):
        site, name = (f"site{i % 3}", f"old{i:02}") if i < files else ("later", "new")
        values = generator.normal(size=(rows, features)) * (1 if i < files else 2)
        values[:, :2] *= 1 + i % 3
        frame = pd.DataFrame(values @ mixing).add_prefix("x").assign(site=site)
        frame.to_parquet(folder / f"{name}.parquet")
    return folder


def upload(s3, folder):
    url = s3.url()
    for file in folder.iterdir():
        s3.put(f"{url}/{file.name}", file)
    return url


@dataclass
class Outcome:
    states: dict
    k: int
    eigenvalues: list
    verdicts: dict
    features: np.ndarray

    def assert_equals(self, other):
        assert (self.states, self.k, self.verdicts) == (other.states, other.k, other.verdicts)
        assert self.verdicts["later"] == "drift"
        # Sums are merged in another order, which is all that may differ.
        np.testing.assert_allclose(self.eigenvalues, other.eigenvalues, rtol=1e-10)
        np.testing.assert_allclose(self.features, other.features, atol=1e-6)


def run_job(cli, store, inputs, output, *options, read=None):
    """Ingest, fit, ingest a later site, check, transform and verify."""

    def run(command, *arguments, code=0):
        ran = cli(command, store, *arguments, "--json")
        assert ran.code == code, ran.err
        return ran.json

    run("ingest", f"{inputs}/old*.parquet", "--state-column", "site", *options)
    model = run("fit", *options)
    run("ingest", f"{inputs}/new.parquet", *options)
    checked = run("check", *options, code=3)
    run("transform", f"{inputs}/new.parquet", "-o", output, *options)
    run("verify", *options)
    return Outcome(
        {name: state["rows"] for name, state in run("status")["states"].items()},
        model["k"],
        model["eigenvalues"],
        {name: state["verdict"] for name, state in checked["states"].items()},
        np.load(io.BytesIO(read(output)) if read else output),
    )
