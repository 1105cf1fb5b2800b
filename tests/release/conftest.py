"""The two promises to users: programs that follow the docs keep working, and what a release stored opens.

These tests use only what docs/reference.md calls public. They hold no wording, no internals and no numbers
that an attack measures anew. make_fixtures.py says how the files of release 0.1.0 were recorded.
"""

import csv
import json
import os
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="session")
def released(tmp_path_factory, own_services):
    """The fixtures, unpacked and never written to. The bundles' secrets are where their maker has them."""
    folder = tmp_path_factory.mktemp("released")
    shutil.copytree(FIXTURES, folder, ignore=shutil.ignore_patterns("*.tar.xz"), dirs_exist_ok=True)
    for archive in FIXTURES.glob("*.tar.xz"):
        shutil.unpack_archive(archive, folder, filter="data")
    shutil.copytree(folder / "share", os.environ["XDG_DATA_HOME"], dirs_exist_ok=True)
    return folder


@pytest.fixture(autouse=True)
def working_folder(released, workdir, store):
    """Each test runs among the release's models and data, with an empty MLflow store and no output folder."""
    shutil.copytree(released, workdir, ignore=shutil.ignore_patterns("runs", "bundles"), dirs_exist_ok=True)


@pytest.fixture(scope="session")
def recorded():
    """`recorded(name)`: what the release answered, from fixtures/recorded/NAME.json."""
    return lambda name: json.loads((FIXTURES / f"recorded/{name}.json").read_bytes())


@pytest.fixture
def restore(released):
    """`restore(folder)` copies one of the release's folders into the working folder, and gives its path."""
    return lambda folder: shutil.copytree(released / folder, Path(folder))


@pytest.fixture
def stored_run(recorded, restore):
    """`stored_run(name)` restores a recorded run, and gives its command and its folder."""

    def run(name):
        record = recorded(f"runs/{name}")
        return record.get("command"), restore(record["folder"])

    return run


@pytest.fixture
def cli(capsys, monkeypatch):
    """`cli(line, status=0)` runs `python -m extractlab LINE` in this process, and gives what it printed."""
    monkeypatch.setenv("COLUMNS", "1000")  # so that no line is wrapped

    def run(line, status=0):
        monkeypatch.setattr(sys, "argv", ["extractlab", *shlex.split(line)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            runpy.run_module("extractlab", run_name="__main__")
        printed = capsys.readouterr()
        assert (ended.value.code or 0) == status, printed.err
        return printed.out if status == 0 else printed.out + printed.err

    return run


def _like(now, then):
    """`now` without the keys that `then` lacks, at any depth."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: _like(now[key], then[key]) for key in then if key in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return [_like(*pair) for pair in zip(now, then, strict=True)]
    return now


def _approximately(value, tolerance):
    if isinstance(value, dict):
        return {key: _approximately(each, tolerance) for key, each in value.items()}
    if isinstance(value, list):
        return [_approximately(each, tolerance) for each in value]
    return pytest.approx(value, rel=tolerance, abs=tolerance) if isinstance(value, float) else value


@pytest.fixture(scope="session")
def assert_keeps():
    """`assert_keeps(now, then, tolerance=0)`: the JSON value `now` has each field of `then`, unchanged."""

    def check(now, then, tolerance=0):
        assert _like(now, then) == _approximately(then, tolerance)

    return check


def _read_results(folder):
    def parsed(cell):
        try:
            return float(cell)
        except ValueError:
            return cell

    with (folder / "results.csv").open(encoding="utf-8", newline="") as file:
        return [{name: parsed(cell) for name, cell in row.items()} for row in csv.DictReader(file)]


@pytest.fixture
def results(released):
    """`results(folder)`: the rows of its results.csv now, and as the release wrote it.

    It checks that the release's columns are still there in their order, and leaves out any others.
    """

    def read(folder):
        now, then = _read_results(Path(folder)), _read_results(released / folder)
        assert [name for name in now[0] if name in then[0]] == list(then[0])
        return [{name: row[name] for name in then[0]} for row in now], then

    return read


@pytest.fixture
def assert_same_trials(results):
    """`assert_same_trials(folder)`: its results.csv lists the trials that the release's did."""

    def trials(rows):
        return [[row.get(name) for name in ("attack", "defense", "variant", "seed")] for row in rows]

    def check(folder):
        now, then = results(folder)
        assert trials(now) == trials(then)

    return check


@pytest.fixture
def assert_files_kept(released):
    """`assert_files_kept(folder, *patterns)`: the release's files that match are there, byte for byte."""

    def check(folder, *patterns):
        for pattern in patterns:
            paths = [path.relative_to(released) for path in (released / folder).glob(pattern)]
            assert paths, f"The release wrote no {pattern} in {folder}."
            assert [path for path in paths if path.read_bytes() != (released / path).read_bytes()] == []

    return check
