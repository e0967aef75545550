"""The benchmarks run, and print figures."""

import re

from benchmarks.monitor import activity as monitor_activity
from benchmarks.monitor import alarms as monitor_alarms
from benchmarks.monitor import scaling as monitor_scaling


def test_alarms(capsys):
    monitor_alarms.main(["--quick"])
    assert re.search(r"\| Gaussian( \| 0.0%){4}( \| 100.0%){4}", capsys.readouterr().out)


def test_activity(shared_data, capsys):
    monitor_activity.main(["--data", str(shared_data), "--quick"])
    assert "| LIFE, defaults | 0/1 (0%) | 6/6 (100%) |" in capsys.readouterr().out


def test_scaling(capsys):
    monitor_scaling.main(["--quick"])
    assert re.search(r"\| checked \| Store.check \| \d", capsys.readouterr().out)
