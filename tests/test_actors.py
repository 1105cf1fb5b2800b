import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from extractlab import extract
from extractlab.actors.dispatch import ATTEMPTS, Dispatcher
from extractlab.actors.pool import Pool
from extractlab.actors.tab import AHEAD, Tab
from extractlab.errors import RunError
from extractlab.models.synthetic import balanced
from extractlab.models.victim import Victim

pytestmark = pytest.mark.usefixtures("ray_cluster")


def test_two_workers_make_the_same_copy_with_the_same_queries():
    victim = Victim(balanced((12, 8, 8, 4), 0), "victim")
    alone, shared = (extract(victim.label, 12, workers=workers) for workers in (0, 2))
    assert (shared.status, shared.queries) == ("exact", alone.queries)
    torch.testing.assert_close(shared.model.state_dict(), alone.model.state_dict(), rtol=0, atol=0)


def test_an_error_that_label_raises_in_a_worker_reaches_the_caller():
    victim, driver = Victim(balanced((8, 6, 3), 0), "victim"), os.getpid()

    def label(x):
        if os.getpid() != driver:
            raise ConnectionError("the endpoint is down")
        return victim.label(x)

    with pytest.raises(ConnectionError, match="the endpoint is down"):
        extract(label, 8, workers=1)


def run_on(kind, losses):
    """One task, on an actor that is light to start."""
    pool = Pool("worker", kind)
    errand = SimpleNamespace(start=lambda actor: actor.work.remote(), lost=lambda: losses.append(1))
    try:
        return Dispatcher(pool, Pool("replica", kind), (1, 0), lambda _: None).on_replicas([errand])
    finally:
        pool.dismiss()


def test_a_task_that_kills_every_actor_is_given_up():
    class Crashing:
        def work(self):
            os._exit(1)

    with pytest.raises(RunError, match=f"lost its actor {ATTEMPTS} times"):
        run_on(Crashing, losses := [])
    assert len(losses) == ATTEMPTS


def test_actors_that_cannot_start_are_given_up_with_the_cause():
    class Unfit:
        def __init__(self):
            raise ModuleNotFoundError("No module named 'mine'")

    with pytest.raises(RunError, match=r"could start.*No module named 'mine'"):
        run_on(Unfit, [])


def test_a_walk_that_was_given_up_but_lives_sends_no_more_than_it_was_charged():
    tab, sent = Tab.open(100 * AHEAD), []
    label = tab.around(lambda rows: sent.append(len(rows)))
    for _ in range(50):
        label(np.zeros((100, 1)))
    charged = tab.close()
    assert 5000 <= charged <= 5000 + AHEAD
    with pytest.raises(RunError):
        for _ in range(1000):
            label(np.zeros((100, 1)))
    assert sum(sent) <= charged
