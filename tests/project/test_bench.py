"""How measurements become tables. `scripts/bench --quick` tries the benchmarks themselves."""

import pytest

from bench import record, tables
from bench.measurements import (
    LARGE_WRITE,
    MB,
    NINE_P,
    TENFOLD,
    USUAL,
    WORKSPACE,
    Measurement,
    summarise,
)
from bench.record import Record


def boots(warm, cold):
    tools = {"smolpack --cold": cold, "smolpack": warm}
    return [Measurement("boot", USUAL, tool, seconds) for tool, seconds in tools.items()]


def rows(table):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()[2:]]


def test_runs_come_to_the_median_time_and_the_most_memory():
    key = ("build", USUAL, "smolpack")
    runs = [Measurement(*key, seconds, peak_memory=5) for seconds in (9, 1, 2)]
    runs.append(Measurement(*key, peak_memory=7))
    assert summarise(runs) == [Measurement(*key, 2, None, 7)]


def test_the_comparison_has_both_sizes_and_smolpack_first():
    tenfold = Measurement("boot", TENFOLD, "smolpack", 0.5, peak_memory=120 * MB)
    results = Record("", {"boot": [*boots(0.25, 4), tenfold]}).results
    assert rows(tables.comparison(results)) == [
        ["**boot**", "smolpack", "250 ms", "", "", "500 ms", "", "120 MB"],
        ["", "smolpack --cold", "4 s", "", "", "", "", ""],
    ]


@pytest.mark.parametrize(
    ("cold", "target", "goal"),
    [(5.9, "**missed**", "**missed**"), (6, "met", "**missed**"), (15, "met", "met")],
)
def test_only_a_missed_target_fails_the_run(cold, target, goal):
    results = Record("", {"boot": boots(1, cold)}).results
    (row,) = rows(tables.targets(results))
    assert row[-2:] == [f"6x less: {target}", f"15x less: {goal}"]
    assert tables.misses_a_target(results) == (target != "met")


def test_a_volume_is_shown_beside_9p_and_the_workspace():
    times = {"smolpack": 2, NINE_P: 0.5, WORKSPACE: 0.25}
    writes = [Measurement(LARGE_WRITE, USUAL, *each, 100 * MB) for each in times.items()]
    results = Record("", {"volumes": writes}).results
    assert rows(tables.volumes(results)) == [[LARGE_WRITE, "50 MB/s", "200 MB/s", "400 MB/s"]]
    assert tables.misses_a_target(results)


def test_a_benchmark_renews_only_its_own_rows_and_names_its_host():
    build = [Measurement("build", USUAL, "smolpack", 1.5)]
    old = Record("A laptop.", {"build": build, "boot": boots(0.25, 4)})
    page = record.filled(record.PAGE.read_text(), old)

    renewed = record.filled(page, old.renewed_by(Record("A laptop.", {"boot": boots(0.125, 4)})))
    assert [each in renewed for each in (" 1.5 s", " 125 ms", " 250 ms")] == [True, True, False]
    assert record.filled(renewed, old) == page

    moved = record.filled(page, old.renewed_by(Record("A server.", {"boot": boots(0.125, 4)})))
    assert " 1.5 s" in moved
    assert "A laptop.\n\n`boot` ran on another host. A server." in moved


def test_the_docs_have_the_recorded_figures():
    if not record.FIGURES.exists():
        pytest.skip("`scripts/bench --write` has not been run")
    page = record.PAGE.read_text()
    assert record.filled(page, record.read()) == page
