"""A head with no CPUs, and two workers with pretend GPUs that come late. story.py has the events."""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from extractlab.actors.counter import RESERVED_AHEAD
from extractlab.runtime.session import _PRIVATE_ENVIRONMENT


@pytest.fixture(scope="module")
def story():
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory(prefix="nodes", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | _PRIVATE_ENVIRONMENT | {"HOME": home, "RAY_TMPDIR": home}
        command = [sys.executable, Path(__file__).with_name("story.py"), home]
        try:
            subprocess.run(command, env=environment, check=True, timeout=900)
            return json.loads(Path(home, "story.json").read_text())
        finally:
            for process in psutil.process_iter():  # what the killed node has left
                with suppress(psutil.Error):
                    if process.environ().get("RAY_TMPDIR") == home:
                        process.kill()


def test_what_the_cluster_can_never_hold_is_refused_with_the_reason(story):
    extraction, sweep = story["no_cpus"]
    assert re.search("actor needs 0.25 CPU .* 1 with 0 CPU", extraction)
    assert re.search("trial needs 1 CPU .* 1 with 0 CPU", sweep)
    assert re.search("9 workers can never run .* room for 8 on nodes with GPUs", story["too_many"])


def test_trials_ask_for_gpus_before_there_is_one_and_then_run_on_all_nodes(story):
    assert story["asked"]
    assert all(bundle == {"CPU": 1, "GPU": 0.5} for bundle in story["asked"])
    assert len({trial["node"] for trial in story["trials"]}) == 2
    assert [len(trial["gpus"]) for trial in story["trials"]] == [1, 1]


def test_actors_have_readable_names_and_take_gpus_on_all_nodes_though_the_driver_has_none(story):
    assert (len(story["ample"]["nodes"]), story["ample"]["gpus"]) == (2, [1])
    seats = {name.rpartition(" (")[0] for name, _ in story["actors"] if name}
    assert seats == {f"{kind} {seat}" for kind in ("dual-point worker", "sign replica") for seat in (1, 2)}


def test_after_an_actor_and_a_node_die_the_copy_is_the_same_and_lost_queries_count(story):
    run = story["ample"]
    assert (run["faults"], story["nodes_left"]) == (["actor", "node"], 2)
    assert (run["status"], run["same"]) == ("exact", True)
    assert run["calm_queries"] < run["sent"] <= run["queries"] <= run["sent"] + 2 * RESERVED_AHEAD
    assert run["stages"] == run["calm_stages"] | {"interrupted": run["queries"] - run["calm_queries"]}


def test_a_budget_with_no_room_for_the_loss_still_holds_and_still_pays_for_the_check(story):
    run = story["tight"]
    assert run["calm_queries"] + run["stages"]["interrupted"] > run["budget"]
    assert run["sent"] <= run["queries"] <= run["budget"]
    assert run["stages"]["verification"] >= 0.95 * run["budget"] / 10
