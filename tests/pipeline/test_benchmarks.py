"""The speed and memory benchmarks run. Their figures are not tested."""

from benchmarks.performance import memory, speed


def test_the_speed_table_has_a_ratio_for_each_target(capsys):
    speed.main(["--quick"])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if " | " in line]
    aimed = [row for row in rows if row[-1].startswith(("≤", "≥"))]
    assert len(aimed) == 5
    assert all("× its" in row[-2] for row in aimed)
    assert "`status`" in rows[-1][0]


def test_the_memory_table_has_a_peak_for_each_step_and_a_prediction(capsys):
    memory.main(["--quick"])
    assert capsys.readouterr().out.splitlines()[-1].count(" MB |") == 4
