"""The benchmarks' suite and report, and the benchmarks that are quick enough to try."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

import tenshm


def figure(scenario, subject, value, measure="rate", unit="rows/s"):
    row = {"scenario": scenario, "subject": subject, "measure": measure, "value": value}
    return json.dumps({**row, "unit": unit}) + "\n"


FIGURES = (
    figure("1 worker", "a|b", 0.012345)
    + figure("1 worker", "tenshm", 1234567)
    + figure("10 workers", "tenshm", 999.9)
    + figure("10 workers", "a|b", 40, "skipped", "GB would not fit")
)
EVERYTHING = "<!-- table toy rows=scenario,measure -->\n"


@pytest.fixture
def record(tmp_path):
    def write(figures, machine="box", unfinished=()):
        run = {"hardware": f"a {machine}", "date": "today", "unfinished": unfinished}
        (tmp_path / machine).mkdir(exist_ok=True)
        (tmp_path / machine / "run.json").write_text(json.dumps(run))
        (tmp_path / machine / "toy.jsonl").write_text(figures)

    write(FIGURES)
    return write


@pytest.fixture
def page(tmp_path):
    return tmp_path / "page.md"


@pytest.fixture
def write(record, page, tmp_path):
    def run(text, *options):
        page.write_text(text)
        command = [sys.executable, ROOT / "bench/report.py", "--results", tmp_path, "write"]
        return subprocess.run([*command, page, *options], capture_output=True, text=True)

    return run


def test_write_fills_the_blocks_and_leaves_the_prose(write, page):
    table = r'<!-- table toy scenario="(\d+) .*" -->'
    text = f"Before.\n{table}\n%sBetween.\n<!-- machines -->\n%s"
    assert "is behind the results" in write(text % ("| stale |\n", ""), "--check").stderr
    assert write(text % ("| stale |\n", "")).returncode == 0
    assert page.read_text() == text % (
        "| Scenario (rows/s) | tenshm | a\\|b |\n|-|-:|-:|\n"
        "| 1 | 1.23M | 0.0123 |\n| 10 | 1,000 | would not fit |\n",
        "| Machine | Hardware | Measured |\n|-|-|-|\n| box | a box | today |\n",
    )
    assert write(page.read_text(), "--check").returncode == 0


def test_a_figure_goes_into_one_table_only(write, page):
    assert write(f'<!-- table toy scenario="1 worker" -->\n{EVERYTHING}').stderr == ""
    assert (page.read_text().count("1.23M"), page.read_text().count("1,000")) == (1, 1)


def test_machines_get_a_column_and_their_failures_are_listed(write, record, page):
    record(figure("1 worker", "tenshm", 7), "crate", ["toy"])
    assert write(f"<!-- machines -->\n{EVERYTHING}").stderr == ""
    assert "| crate | 1 worker | rate | 7 |" in page.read_text()
    assert "today; these did not finish: toy" in page.read_text()


def test_ratios_are_to_the_best_peer_for_rates_and_for_times(write, record, page):
    rates = {"tenshm": 60, "slow": 10, "fast": 20, "limit: the bus": 99}
    times = {"tenshm": 4, "slow": 8, "fast": 1}
    record(
        "".join(figure("rate", name, value) for name, value in rates.items())
        + "".join(figure("time", name, value, unit="ms") for name, value in times.items())
    )
    jobs = '<!-- summary\n"A job" toy\n-->\n<!-- headline\nIts toy scenario=rate\n-->\n'
    assert write(jobs + EVERYTHING).stderr == ""
    summary = "| A job | box | 2 | 3x | 1.6x | **0.25x** | time: tenshm beside fast |"
    assert summary in page.read_text()
    assert "| Its | 60 rows/s | fast: 20 rows/s |" in page.read_text()


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("<!-- table toy measure=speed -->\n", "no figure matches"),
        (EVERYTHING + EVERYTHING, "no figure matches"),
        ('<!-- table toy scenario="1 worker" -->\n', "no table shows 2 of toy's figures"),
        ("<!-- table toy rows=measure -->\n", "two figures fall in"),
        ("<!-- table toy colums=subject -->\n", "no setting 'colums'"),
        ("<!-- table absent -->\n", "no machine has results of 'absent'"),
        ("<!-- summary\nJob toy subject=tenshm\n-->\n", "'Job': no figure has a peer"),
    ],
)
def test_a_bad_page_changes_nothing(write, page, block, message):
    done = write(block)
    assert (done.returncode, done.stderr.count("\n"), page.read_text()) == (1, 1, block)
    assert message in done.stderr


@pytest.mark.parametrize("kind", ['scenario="1 worker"', r'x="\d+"'])
def test_the_same_figures_give_the_same_plot(write, page, tmp_path, kind):
    pytest.importorskip("matplotlib")
    pictures = set()
    for _ in range(2):
        assert write(f"<!-- plot toy {kind} -->\n{EVERYTHING}").stderr == ""
        pictures.add((tmp_path / "toy.svg").read_text())
    assert "![rate](toy.svg)" in page.read_text()
    assert ["rate (rows/s)" in picture for picture in pictures] == [True]


def in_build(*command):
    build = Path(tenshm.__file__).parents[2]
    if not os.access(build / "bench/starting/leader", os.X_OK):
        pytest.skip("needs a build folder")
    return subprocess.run(command, cwd=build, capture_output=True, text=True)


def figures_from(*command):
    done = in_build(*command)
    assert done.returncode == 0, done.stderr
    return list(map(json.loads, done.stdout.splitlines()))


def bench(name, *options):
    return figures_from(sys.executable, ROOT / "bench/suite.py", "--json", name, "--", *options)


SUITE_OF_SCRIPTS = """
import sys
sys.path.insert(0, {folder!r})
import suite
suite.BENCHMARKS = {{
    name: suite.Entry(["sh", "-c", f"echo '{line}'; {{ending}}"], limit, limit)
    for name, ending, limit in [("fails", "false", 20), ("hangs", "sleep 99", 2), ("works", "", 20)]
}}
sys.exit(suite.main())
"""


def test_a_run_outlives_failures_and_replaces_the_last_whole(record, tmp_path):
    line = figure("1 worker", "tenshm", 7).replace("{", '{"benchmark": "toy", ').strip()
    quoted = line.replace('"', '\\"').replace("{", "{{").replace("}", "}}")
    script = SUITE_OF_SCRIPTS.format(folder=str(ROOT / "bench"), line=quoted)
    done = in_build(sys.executable, "-c", script, "--record=box", "--results", tmp_path)
    assert (done.returncode, done.stdout.count("1 worker  tenshm")) == (1, 3)
    assert done.stderr.endswith("these failed: fails, hangs\n")
    kept = {path.stem: path.read_text() for path in (tmp_path / "box").glob("*.jsonl")}
    assert kept == dict.fromkeys(["fails", "hangs", "works"], figure("1 worker", "tenshm", 7))
    assert json.loads((tmp_path / "box/run.json").read_text())["unfinished"] == ["fails", "hangs"]


def test_part_of_a_run_is_not_recorded(tmp_path):
    options = "dict", "--record=box", "--results", tmp_path
    done = in_build(sys.executable, ROOT / "bench/suite.py", *options)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert "--record keeps one whole run" in done.stderr


def test_every_interface_serves_right_answers():
    pytest.importorskip("torch")
    rows = bench("serving", "--device=cpu", "--seconds=0.05", "--only=16 x 1 of")
    assert sum(row["measure"] == "throughput" for row in rows) == 7


def test_a_search_through_submit_gets_right_answers():
    pytest.importorskip("torch")
    options = "--device=cpu", "--warm-up=0", "--seconds=0.1", "--only=four", "--subjects=submit"
    (rate,) = (row for row in bench("models", *options) if row["measure"] == "throughput")
    assert rate["subject"] == "tenshm, submit"


def test_only_workers_with_copies_pay_for_the_data():
    rows = bench("starting", "--workers=2", "--megabytes=64")
    private = [row for row in rows if row["measure"] == "worker private"]
    assert len(private) == 16
    for row in private:
        assert (row["value"] > 60) == row["subject"].endswith("copied"), row


def test_a_case_that_would_not_fit_is_reported_as_skipped():
    options = "--json", "-n2", "--megabytes=10", "--memory-budget=20000000"
    rows = figures_from("bench/starting/leader", *options)
    skipped = {row["subject"] for row in rows if row["measure"] == "skipped"}
    assert skipped == {"spawn, copied", "fork server, copied"}
