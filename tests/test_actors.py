import os
import threading
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import ray
import torch

from extractlab import extract
from extractlab.actors import ray_executor
from extractlab.actors.counter import RESERVED_AHEAD, QueryAllowance, start_counter
from extractlab.actors.dispatch import MAX_ATTEMPTS, Dispatcher
from extractlab.errors import InputError, RunError
from extractlab.executor import WORKER
from extractlab.models.architectures.synthetic import balanced
from extractlab.models.victim import Victim
from extractlab.targets.meter import COUNT_FILE, metering
from extractlab.targets.oracle import Oracle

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
    job = SimpleNamespace(start=lambda actor: actor.work.remote(), abandon=lambda: losses.append(1))
    with closing(Dispatcher(kind, 1, lambda _: None)) as dispatcher:
        return dispatcher.run(WORKER, [job])


def test_a_task_that_kills_every_actor_is_given_up():
    class Crashing:
        def work(self):
            os._exit(1)

    with pytest.raises(RunError, match=f"lost its actor {MAX_ATTEMPTS} times"):
        run_on(Crashing, losses := [])
    assert len(losses) == MAX_ATTEMPTS


def test_actors_that_cannot_start_are_given_up_with_the_cause():
    class Unfit:
        def __init__(self):
            raise ModuleNotFoundError("No module named 'mine'")

    with pytest.raises(RunError, match=r"could start.*No module named 'mine'"):
        run_on(Unfit, [])


def test_a_walk_that_was_given_up_but_lives_sends_no_more_than_it_was_charged():
    allowance, sent = QueryAllowance(start_counter(), 100 * RESERVED_AHEAD), []
    label = allowance.around(lambda rows: sent.append(len(rows)))
    for _ in range(50):
        label(np.zeros((100, 1)))
    charged = allowance.close()
    assert 5000 <= charged <= 5000 + RESERVED_AHEAD
    with pytest.raises(RunError):
        for _ in range(1000):
            label(np.zeros((100, 1)))
    assert sum(sent) <= charged


def test_without_its_counter_a_task_sends_nothing_more_and_is_charged_its_limit():
    allowance, sent = QueryAllowance(counter := start_counter(), 500), []
    ray.kill(counter)
    with pytest.raises(RunError, match="counts the workers' queries died"):
        allowance.around(sent.append)(np.zeros((1, 1)))
    assert (sent, allowance.close()) == ([], 500)


def test_a_label_that_cannot_be_pickled_is_refused():
    victim, lock = Victim(balanced((8, 6, 3), 0), "victim"), threading.Lock()
    with pytest.raises(InputError, match="cannot be sent to the workers"):
        extract(lambda x: lock and victim.label(x), 8, workers=1)


def test_shared_values_are_stored_once_and_moved_and_the_meter_bounds_a_running_task(tmp_path):
    class Movable:
        def __init__(self, moves):
            self.moves = moves

        def to(self, device):
            self.moves.append(device)
            return Movable([*self.moves])

    def ask(shared, rows, oracle):
        oracle.labels(torch.ones(rows, 1))
        return shared[0].moves, shared[1], int((tmp_path / COUNT_FILE).read_text().split()[1])

    lasting = Movable([])
    with metering(tmp_path) as meter, ray_executor(1) as executor:
        oracle = Oracle(lambda x: x[:, 0], meter=meter)
        results = [
            executor.map(ask, (lasting, name), [3], oracle=oracle, max_queries=[100]) for name in ("a", "b")
        ]
    assert results == [[(["cpu", "cpu"], "a", 100)], [(["cpu", "cpu"], "b", 103)]]
    assert (lasting.moves, oracle.queries, oracle.lost) == (["cpu"], 6, 0)


def test_a_lost_task_runs_again_within_the_budget(tmp_path):
    def ask(_shared, _task, oracle):
        oracle.labels(torch.ones(10, 1))
        if not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return oracle.max_queries

    oracle = Oracle(lambda x: x[:, 0], 200)
    with ray_executor(1) as executor, oracle.keeping(50):
        assert executor.map(ask, None, [0], oracle=oracle, max_queries=[100]) == [50]
    assert (oracle.queries, oracle.lost) == (110, 100)
