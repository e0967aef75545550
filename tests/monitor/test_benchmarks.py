"""The benchmarks run, and print figures."""

import re

from benchmarks.monitor import activity as monitor_activity
from benchmarks.monitor import alarms as monitor_alarms
from benchmarks.monitor import scaling as monitor_scaling
from benchmarks.monitor import streams as monitor_streams


def test_alarms(capsys):
    monitor_alarms.main(["--quick"])
    assert re.search(r"\| Gaussian( \| 0.0%){5}( \| 100.0%){4}", capsys.readouterr().out)


def test_activity(shared_data, capsys):
    monitor_activity.main(["--data", str(shared_data), "--quick"])
    assert "| LIFE, defaults | 0/1 (0%) | 6/6 (100%) |" in capsys.readouterr().out


def test_streams(shared_data, capsys):
    monitor_streams.main(["--data", str(shared_data), "--quick", "--only", "skab"])
    assert re.search(r"\| whole \| [01]/12 \| 12/12 \| 96/96 \|", capsys.readouterr().out)


def test_scaling(capsys):
    monitor_scaling.main(["--quick"])
    assert re.search(r"\| checked \| Store.check \| \d", capsys.readouterr().out)
