import os

import pytest
import torch

from extractlab import extract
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
