import shlex

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from lifestream_storage import limits
from lifestream_storage.errors import InputError
from tests.reading.helpers import mentions, read, refusal


@pytest.fixture(params=["csv", "parquet", "frame"])
def saved(request, tmp_path):
    """Turns columns into each kind of source that has named columns."""

    def save(index=False, **columns):
        frame = pd.DataFrame(columns)
        if index:
            frame.index = [9, 4, 7][: len(frame)]
        if request.param == "frame":
            return frame
        path = tmp_path / f"t.{request.param}"
        getattr(frame, f"to_{request.param}")(path, index=index)
        return path

    return save


def test_later_columns_are_aligned_by_name(saved):
    assert read(saved(b=[2], a=[1]), features=("a", "b")).features.tolist() == [[1, 2]]


def test_missing_and_added_columns_are_named(saved):
    mentions(read(saved(a=[1], c=[3]), features=("a", "b")).notes, "lacks 'b'", "passed over 'c'")
    source = saved(a=[1], c=[3])
    assert read(source, features=("a",), exclude=("c", "gone")).features.tolist() == [[1]]
    mentions(refusal(source, features=("a", "c"), exclude=("c",)), "'c'", "new store")


def test_names_that_differ_only_in_case_stay_apart(saved):
    assert read(saved(A=[2], a=[1]), features=("a", "A")).features.tolist() == [[1, 2]]
    np.testing.assert_array_equal(read(saved(A=[2]), features=("a", "A")).features, [[np.nan, 2]])


def test_a_bare_array_is_aligned_by_position():
    table = read(np.array([[1, 2]]), features=("b", "a"), target=("y",))
    assert (table.names, table.features.tolist(), table.roles.target) == (("b", "a"), [[1, 2]], ())
    mentions(refusal(np.ones((1, 3)), features=("b", "a")), "3 columns", "2 features")


def test_a_column_of_a_bare_array_can_take_a_role():
    table = read(np.array([[7, 1, 2]]), state_column="x0", target=("x2",))
    assert (table.state, table.names, table.target) == (["7"], ("x1",), ["2"])


def test_states_are_kept_exactly(saved):
    states = ["NA", "None", "001", "1", "1.0", "Zürich", "a/b", "..", "<script>", "=1+1"]
    table = read(saved(s=states, a=range(10)), state_column="s", sequence_column="s")
    assert table.state == table.sequence == states
    mentions(table.notes, "took 'NA' as one of the states")


@pytest.mark.parametrize(("value", "name"), [(7, "7"), (7.0, "7.0"), (True, "True")])
def test_a_state_has_one_name_in_every_format(saved, value, name):
    assert read(saved(s=[value], a=[1.5]), state_column="s").state == [name]


@pytest.mark.parametrize("states", [["x", None], ["x", ""], ["x", " "], [1, np.nan]])
def test_an_empty_state_is_refused_even_when_rows_may_be_dropped(saved, states):
    message = refusal(saved(s=states, a=[1, 2]), state_column="s", drop_nonfinite=True)
    mentions(message, "row 2", "'s'", "empty")


@pytest.mark.parametrize("other", ["zürich", "Zu\u0308rich", "Zürich."])
def test_states_that_look_alike_are_kept_apart_and_noted(saved, other):
    table = read(saved(s=["Zürich", other], a=[1, 2]), state_column="s")
    assert table.state == ["Zürich", other]
    mentions(table.notes, "look alike")


def test_states_from_a_constant_a_file_name_and_a_folder(csv_file):
    path = csv_file("a\n1\n", "site=a%2Fb/day=1/v1.2.csv")
    assert read(path, state="..").state == [".."]
    assert read(path, state_from="filename").state == ["v1.2"]
    assert read(path, state_column="Site").state == ["a/b"]
    path = csv_file("a\n1\n", "site=__HIVE_DEFAULT_PARTITION__/0.csv")
    mentions(refusal(path, state_column="site"), "empty")


def test_a_folder_can_take_any_role_and_a_column_comes_first(csv_file):
    path = csv_file("a,site\n1,x\n", "site=y/date=2024-03-05/label=cat/run=01/unused=1/t.csv")
    roles = {"time_column": "date", "target": ("label",), "sequence_column": "run"}
    table = read(path, state_from="month", exclude=("unused",), carry=("site", "run"), **roles)
    assert (table.state, table.target, table.sequence) == (["2024-03"], ["cat"], ["01"])
    assert table.batches[0].carried.to_pydict() == {"site": ["x"], "run": ["01"]}
    assert table.names == ("a",)


@pytest.mark.parametrize(
    ("period", "states"),
    [
        ("hour", ["2024-01-31T23", "2024-02-01T00"]),
        ("day", ["2024-01-31", "2024-02-01"]),
        ("month", ["2024-01", "2024-02"]),
    ],
)
def test_states_from_periods_in_utc(saved, period, states):
    times = pd.to_datetime(["2024-02-01 00:30+01:00", "2024-02-01 01:30+01:00"])
    table = read(saved(t=times, a=[1, 2]), time_column="t", state_from=period)
    assert table.state == states
    expected = np.array(["2024-01-31T23:30", "2024-02-01T00:30"], "datetime64[ns]")
    np.testing.assert_array_equal(table.time, expected, strict=True)


@pytest.mark.parametrize(
    "dates", [("1/2/24", "1/13/24"), ("02/01/2024 09:30", "13/01/2024 09:30"), ("2.1.2024",) * 2]
)
def test_dates_are_read_in_the_only_order_that_fits(saved, dates):
    table = read(saved(t=dates, a=[1, 2]), time_column="t", state_from="day")
    assert table.state[0] == "2024-01-02"


@pytest.mark.parametrize("clock", ["", " %H:%M", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"])
def test_the_usual_ways_to_write_a_date(clock):
    times = pd.to_datetime(["2012-05-12 00:12", "2020-05-20 20:20", "2024-01-13 12:05"])
    numeric = ["%m/%d/%Y", "%d/%m/%y", "%m-%d-%y", "%d-%m-%Y", "%d.%m.%Y", "%d.%m.%y"]
    for date in [*numeric, "%d %b %Y", "%d-%b-%y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"]:
        table = read({"t": list(times.strftime(date + clock)), "a": [1, 5, 3]}, time_column="t")
        np.testing.assert_array_equal(table.time, times if clock else times.normalize(), date)


@pytest.mark.parametrize(
    ("times", "parts"),
    [
        (["01/02/2024", "02/02/2024"], ["ambiguous", "'01/02/2024'", "--date-format"]),
        (["2024-01-01", "soon"], ["row 2", "'soon'"]),
        (["2024-01-01", "9999-12-31"], ["row 2", "2261"]),
        (["2024-01-01", None], ["row 2", "'t'", "--drop-nonfinite"]),
        ([1, 2], ["plain numbers"]),
    ],
)
def test_bad_times_are_named(saved, times, parts):
    mentions(refusal(saved(t=times, a=[1, 2]), time_column="t", state_from="day"), *parts)


def test_times_in_nanoseconds_are_not_rounded(saved):
    times = [1_700_000_000_000_000_001, 1_700_000_000_000_000_002]
    assert read(saved(t=times, a=[1, 2]), time_column="t").time.tolist() == times


def test_all_text_and_date_columns_without_a_role_are_named(saved):
    source = saved(a=[1], who=["x"], when=pd.to_datetime(["2024-01-01"]))
    mentions(read(source).notes, "'when', as dates", "'who', as identifiers")
    assert read(source, exclude=("who", "when")).names == ("a",)


def test_a_remedy_is_a_keyword_in_python_and_can_be_pasted_into_a_shell():
    source = {"a": [1], "who's it": ["5 mg"]}
    with pytest.raises(InputError, match=r"""exclude=\("who's it",\)$""") as caught:
        read(source)
    assert "--" not in str(caught.value)
    pasted = shlex.split(refusal(source).rpartition(" with ")[2])
    assert pasted == ["--exclude", "who's it"]


@pytest.mark.parametrize("convert", [pl.DataFrame, pl.LazyFrame, pa.table, pa.record_batch])
def test_any_frame_is_aligned_by_name(convert):
    assert read(convert({"b": [2], "a": [1]}), features=("a", "b")).features.tolist() == [[1, 2]]
    mentions(read(convert({"c": [2], "a": [1]}), features=("a", "b")).notes, "lacks", "'b'")


@pytest.mark.parametrize("frequency", ["M", "Q", "W"])
def test_a_period_is_its_name_or_its_start_and_never_its_ordinal(tmp_path, frequency):
    periods = pd.period_range("2024-01-01", periods=2, freq=frequency)
    frame = pd.DataFrame({"p": periods, "a": [1, 2]})
    frame.to_parquet(tmp_path / "t.parquet")
    for source in (
        frame,
        frame.set_index("p"),
        frame.astype({"p": "category"}),
        tmp_path / "t.parquet",
    ):
        table = read(source, state_column="p", time_column="p")
        assert table.state == list(map(str, periods))
        np.testing.assert_array_equal(table.time, periods.start_time)
    mentions(read(frame).notes, "left out 'p', as dates")


def test_a_pandas_index_is_not_a_feature(saved):
    source = saved(index=True, a=[1.5, 2, 3])
    table = read(source)
    assert table.names == read(source, features=("a",)).names == ("a",)
    assert table.features.tolist() == [[1.5], [2], [3]]
    assert isinstance(source, pd.DataFrame) or "index" in table.notes


def test_a_large_offset_costs_no_precision(saved):
    assert read(saved(a=[10**9 + 1, 10**9 + 2, 10**9 + 3])).features.var(ddof=1) == 1


def test_infinite_values_are_named_or_dropped_with_the_gaps_and_counted(saved):
    source = saved(
        s=list("xyzx"),
        a=[1, 2, np.inf, 4],
        b=[1, np.nan, np.nan, 4],
        c=[5, 6, 7, 8],
        y=list("pqrp"),
    )
    roles = {"state_column": "s", "target": ("y",)}
    message = refusal(source, block_bytes=1, **roles)
    mentions(message, "row 3", "'a' (1)", "--drop-nonfinite")
    assert read(source, exclude=("b",), drop_nonfinite=True, **roles).dropped == 1
    table = read(source, drop_nonfinite=True, carry=("s",), **roles)
    assert (table.features.tolist(), table.dropped) == ([[1, 1, 5], [4, 4, 8]], 2)
    (batch,) = table.batches
    assert (batch.state.names, batch.target.names) == (("x",), ("p",))
    assert batch.carried["s"].to_pylist() == ["x", "x"]


def test_dropping_every_row_is_refused(saved):
    mentions(refusal(saved(a=[1], b=[np.nan]), drop_nonfinite=True), "leaves none", "'b' (1)")


def test_dropping_most_rows_is_noted(saved):
    source = saved(a=[1, 2, 3], b=[np.nan, np.nan, 1])
    mentions(read(source, drop_nonfinite=True).notes, "most of its rows", "gaps are kept")


def test_a_row_number_is_left_out(saved):
    rows = np.arange(100)
    source = saved(id=rows + 7, hour=rows % 24, vast=1e20)
    assert read(source).names == ("hour", "vast")
    assert read(source).notes.endswith("store with --include '*' --include id")
    assert read(source, include=("*", "id")).names == ("id", "hour", "vast")
    assert not read(source, exclude=("id",)).notes


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        (["b", "NA"], "class", ["b", "NA"]),
        ([True, False], "class", ["True", "False"]),
        ([1.0, 2.0], "class", ["1", "2"]),
        (list(range(32)), "class", list(map(str, range(32)))),
        (list(range(33)), "numeric", [[value] for value in range(33)]),
        ([1.0, 2.5], "numeric", [[1.0], [2.5]]),
    ],
)
def test_target_types(saved, values, kind, expected):
    table = read(saved(a=1.5, y=values), target=("y",))
    assert table.roles.target_type == kind
    np.testing.assert_array_equal(table.target, expected)
    assert ("--target-type" in table.notes) == (len(values) == 33)


def test_target_options(saved):
    source = saved(a=[1.5], y=[1], z=[2], label=["p"])
    roles = {"features": ("a",), "exclude": ("y", "z", "label")}
    assert read(source, target=("z", "y"), **roles).target.tolist() == [[2, 1]]
    assert read(source, target=("y",), target_type="numeric", **roles).target.tolist() == [[1]]
    assert read(source, target=("absent",), **roles).target is None
    mentions(refusal(source, target=("y", "absent"), **roles), "no column 'absent'")
    mentions(refusal(source, target=("y", "label"), **roles), "one --target")
    mentions(refusal(source, target=("label",), target_type="numeric", **roles), "--target-type")


def test_a_missing_target_is_a_missing_value(saved):
    source = saved(a=[1, 2], y=[0, np.nan])
    mentions(refusal(source, target=("y",)), "row 2", "'y'")
    assert read(source, target=("y",), drop_nonfinite=True).target == ["0"]


@pytest.mark.parametrize(
    "roles", [{"state_column": "sites"}, {"target": ("sit",)}, {"exclude": ("stie",)}]
)
def test_a_misspelt_column_gets_a_suggestion(saved, roles):
    mentions(refusal(saved(site=[1], a=[2]), **roles), "Did you mean 'site'?")


def test_contradictory_roles(saved):
    mentions(refusal(saved(a=[1]), state="x", state_column="a"), "only one")
    mentions(refusal(saved(a=[1]), state_from="day"), "--time-column")


def test_features_only_ignores_other_roles_and_carries_columns(saved):
    source = saved(s=[None], id=["007"], a=[1.5], note=["new"])
    roles = {"state_column": "s", "target": ("y",), "time_column": "t", "features": ("a",)}
    table = read(source, features_only=True, carry=("id",), **roles)
    assert (table.features.tolist(), table.state, table.target) == ([[1.5]], None, None)
    assert table.batches[0].carried.to_pydict() == {"id": ["007"]}
    mentions(table.notes, "'note'")


def test_carried_quantities_are_numbers(csv_file):
    path = csv_file("id;a;y\n007;1,5;\n008;2,5;3,5\n")
    roles = {"features": ("a",), "target": ("y",), "target_type": "numeric"}
    (batch,) = read(path, features_only=True, carry=("id", "a", "y"), **roles).batches
    assert batch.carried.to_pydict() == {"id": ["007", "008"], "a": [1.5, 2.5], "y": [None, 3.5]}


@pytest.mark.parametrize("features_only", [True, False])
def test_a_wider_embedding_is_not_cut_to_fit(features_only):
    wide = np.ones((1, 3))
    for source, features in [(wide, ("x0", "x1")), ({"e": wide}, ("e_0", "e_1"))]:
        message = refusal(source, features=features, features_only=features_only)
        mentions(message, "3 values in each row", "2 features")


def test_control_characters_in_a_name_do_not_reach_the_terminal():
    assert "\x1b" not in read({"a": [1], "\x1b[2J": ["x"]}).notes


def test_too_many_features(csv_file):
    vast = np.broadcast_to(np.float32(0), (2, 10**9))
    mentions(refusal(vast), "1,000,000,000 features", "8.0 EB", "--exclude")
    mentions(refusal(csv_file("1," * 299_999 + "1\n")), "300,000 features", "720.0 GB")
    assert read({"e": vast, "a": [1, 2]}, exclude=("e",)).names == ("a",)


def test_too_many_states_or_classes():
    ids = np.arange(limits.MAX_STATES + 1)
    mentions(refusal({"a": ids, "id": ids}, state_column="id"), "100,001 states", "MB")
    message = refusal({"a": ids, "id": ids}, target=("id",), target_type="class")
    mentions(message, "limit is 10,000", "--target-type numeric")
    assert len(set(read({"a": ids[1:], "id": ids[1:]}, state_column="id").state)) == 100_000


def test_heart_keeps_every_patient(shared_data):
    path = shared_data / "heart" / "va.csv"
    expected = pd.read_csv(path).drop(columns="num")
    np.testing.assert_array_equal(read(path, target=("num",)).features, expected)


def test_bike_loses_its_dates_and_row_numbers(shared_data):
    path = shared_data / "bike_hourly.csv"
    assert read(path, state_column="mnth").roles.exclude == ("instant", "dteday")
    table = read(path, time_column="dteday", state_from="month")
    frame = pd.read_csv(path)
    assert table.state == [f"{2011 + y}-{m:02}" for y, m in zip(frame.yr, frame.mnth, strict=True)]
