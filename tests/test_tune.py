from dataclasses import dataclass

import pytest

from extractlab.errors import RunError
from extractlab.tune.grid import run_grid


def test_the_other_trials_finish_when_one_fails(ray_cluster, tmp_path, capsys):
    @dataclass
    class Quotient:
        value: float

    results = {}
    with pytest.raises(RunError, match=r"1 of 3 trials failed \(zero\).*ZeroDivisionError"):
        run_grid(
            lambda shared, setting: Quotient(shared / setting),
            12,
            {"two": 2, "three": 3, "zero": 0},
            folder=tmp_path / "tune",
            on_result=results.__setitem__,
        )
    assert results == {"two": {"value": 6}, "three": {"value": 4}}
    assert capsys.readouterr().out == ""
