"""The modules that a `NonparametricHMM` pickled by release 0.1.0 names, under their names then."""

import sys
from importlib import import_module

for _name in "cells", "chunks", "explicit", "fitting", "running", "spectral", "triples":
    sys.modules[f"{__name__}.{_name}"] = import_module(f"lifestream.hmm.{_name}")
