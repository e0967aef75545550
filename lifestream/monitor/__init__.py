"""Did a shift reach the deployed features, and is the model still right?"""

from lifestream.monitor.calibration import Calibration, calibrate
from lifestream.monitor.perturbation import Perturbation
from lifestream.monitor.results import Check, ColumnChange, Part, Performance, StateCheck, Verdict
from lifestream.monitor.sensitivity import Sensitivity, sensitivity
from lifestream.monitor.verdicts import check_states

__all__ = [
    "Calibration",
    "Check",
    "ColumnChange",
    "Part",
    "Performance",
    "Perturbation",
    "Sensitivity",
    "StateCheck",
    "Verdict",
    "calibrate",
    "check_states",
    "sensitivity",
]
