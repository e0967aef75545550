"""The speed and memory benchmarks run. Their figures are not tested."""

from benchmarks.performance import memory, speed


def test_the_speed_table_has_a_ratio_in_each_row(capsys):
    # `run` starts Prefect servers, which the flows' tests do already.
    speed.main(["--quick", "--only", *(w.__name__ for w in speed.WORK if w is not speed.run)])
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if " | " in line]
    assert len(rows[2:]) == 17
    assert all("× its" in row[3] for row in rows[2:])


def test_the_memory_table_has_a_peak_for_each_step_and_a_prediction(capsys):
    memory.main(["--quick", "--only", "2GB"])
    assert capsys.readouterr().out.splitlines()[-1].count(" MB |") == 4
