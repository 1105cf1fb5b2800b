import threading

import pytest
import torch

from extractlab.executor import DeferredExecutor, InProcessExecutor, ThreadExecutor
from extractlab.targets.oracle import BudgetSpent, Oracle


@pytest.fixture(params=[InProcessExecutor(), ThreadExecutor(3, lambda: None)], ids=["in process", "threads"])
def executor(request):
    return request.param


def ask_until_spent(shared, task, oracle):
    with pytest.raises(BudgetSpent):
        while True:
            oracle.labels(torch.ones(2, 1))
    return shared + task, oracle.queries


def test_results_come_in_the_order_of_the_tasks(executor):
    assert executor.map(pow, 2, range(5)) == [1, 2, 4, 8, 16]
    assert executor.map(pow, 2, []) == []


def test_each_task_has_its_own_budget_and_all_queries_are_counted(executor):
    oracle = Oracle(lambda x: x[:, 0], 1000)
    results = executor.map(ask_until_spent, 10, [0, 1, 2], oracle=oracle, max_queries=[501, 4, 300])
    assert (results, oracle.queries) == ([(10, 500), (11, 4), (12, 300)], 804)


def test_tasks_that_could_pass_the_budget_or_its_reserve_do_not_run(executor):
    oracle = Oracle(lambda x: x[:, 0], 10)
    with oracle.keeping(3), pytest.raises(BudgetSpent):
        executor.map(ask_until_spent, 0, [0, 1], oracle=oracle, max_queries=[4, 4])
    assert oracle.queries == 0


def test_a_deferred_executor_gets_tasks_only_once_the_other_work_has_ended():
    def place(_shared, _task, _oracle):
        return threading.current_thread()

    executor = DeferredExecutor(ThreadExecutor(2, lambda: None), iter([True, False]).__next__)
    early, late = (executor.map(place, 0, [0, 1], oracle=Oracle(len), max_queries=[1, 1]) for _ in range(2))
    assert set(early) == {threading.current_thread()}
    assert threading.current_thread() not in late


def test_an_error_on_one_thread_interrupts_the_others():
    interrupted = threading.Event()

    def work(_shared, fails, _oracle):
        if fails:
            raise ConnectionError
        interrupted.wait(30)

    with pytest.raises(ConnectionError):
        ThreadExecutor(2, interrupted.set).map(work, 0, [False, True], oracle=Oracle(len), max_queries=[1, 1])
    assert interrupted.is_set()
