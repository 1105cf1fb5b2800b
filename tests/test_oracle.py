import numpy as np
import pytest
import torch

from extractlab.errors import InputError
from extractlab.targets.meter import COUNT_FILE, Meter, metering
from extractlab.targets.oracle import BATCH_ROWS, BudgetSpent, Oracle


def positive(x):
    return x[:, 0] > 0


def test_rows_go_out_in_float64_batches_and_come_back_in_order():
    batches = []
    oracle = Oracle(lambda x: batches.append((len(x), x.dtype)) or x[:, 0])
    x = torch.arange(BATCH_ROWS + 5.0)[:, None]
    assert oracle.labels(x).tolist() == list(range(len(x)))
    assert oracle.labels(x[:0]).shape == (0,)
    assert batches == [(BATCH_ROWS, np.float64), (5, np.float64)]
    assert oracle.queries == len(x)


def test_a_request_past_the_budget_sends_nothing():
    sent = []
    oracle = Oracle(lambda x: sent.append(len(x)) or positive(x), 10, meter=Meter(count=4))
    with pytest.raises(BudgetSpent):
        oracle.labels(torch.ones(7, 2))
    with pytest.raises(BudgetSpent):
        oracle.charge(7)
    oracle.labels(torch.ones(6, 2))
    assert (sent, oracle.remaining) == ([6], 0)


def test_rows_are_on_disk_before_they_are_sent_and_count_in_the_next_run(tmp_path):
    stored = []

    def answer(x):
        stored.append(int((tmp_path / COUNT_FILE).read_text().split()[1]))
        return positive(x)

    for _ in range(2):
        with metering(tmp_path) as meter:
            oracle = Oracle(answer, 10, meter=meter)
            oracle.labels(torch.ones(3, 2))
            oracle.limited(1).labels(torch.ones(1, 2))
    assert (stored, oracle.remaining) == ([3, 4, 7, 8], 2)


def test_a_reserve_holds_inside_its_block_only():
    oracle = Oracle(positive, 10)
    with oracle.keeping(4), oracle.keeping(1), pytest.raises(BudgetSpent):
        oracle.labels(torch.ones(7, 2))
    assert len(oracle.labels(torch.ones(10, 2))) == 10


def test_rows_count_even_if_no_answer_comes():
    oracle = Oracle(lambda x: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        oracle.labels(torch.ones(3, 2))
    assert oracle.queries == 3


def test_a_victim_may_overwrite_its_input_and_reuse_its_output():
    out = np.zeros(BATCH_ROWS, dtype=np.int64)

    def answer(x):
        out[:] = x[:, 0]
        x[:] = -1
        return out

    x = torch.arange(2.0 * BATCH_ROWS, dtype=torch.float64)[:, None]
    assert Oracle(answer).labels(x).tolist() == x[:, 0].tolist() == list(range(len(x)))


@pytest.mark.parametrize(
    "answer", [[1, 0], [True, False], [1.0, 0.0], [[1], [0]], [[0.2, 0.8], [0.9, 0.1]], torch.tensor([1, 0])]
)
def test_every_usual_form_of_label_is_read(answer):
    assert Oracle(lambda x: answer).labels(torch.ones(2, 3)).tolist() == [1, 0]


@pytest.mark.parametrize(
    "answer",
    [None, 1, [1], ["a", "b"], [0.5, 1], [np.nan, 1], [-1, 1], [[np.nan, 0.5], [0.9, 0.1]], [[0], [0, 1]]],
    ids=str,
)
def test_what_is_not_a_label_for_each_row_is_refused(answer):
    with pytest.raises(InputError, match="oracle"):
        Oracle(lambda x: answer).labels(torch.ones(2, 3))


def test_probabilities_come_only_from_an_oracle_that_serves_them():
    x = torch.tensor([[0.25, 0.75]], dtype=torch.float64)
    assert Oracle(lambda rows: rows).probabilities(x).equal(x)
    with pytest.raises(InputError, match="labels only"):
        Oracle(positive).probabilities(x)
