from contextlib import nullcontext

import pytest
import torch

from extractlab.errors import InputError
from extractlab.models.architectures.mlp import mlp
from extractlab.models.victim import Victim
from extractlab.workflows.folder import run_folder

IDENTITY = {"command": "extract", "model": "abc", "seed": 0}


def claim(out, max_queries=100, **changes):
    with run_folder(out, IDENTITY | changes, max_queries, ["result.json"]) as folder:
        return folder


def test_the_same_run_resumes_with_the_same_or_a_larger_budget(tmp_path):
    assert claim(tmp_path) == claim(tmp_path) == claim(tmp_path, 200) == claim(tmp_path, None)
    with pytest.raises(InputError, match="no query budget"):
        claim(tmp_path, 10**9)


@pytest.mark.parametrize(
    ("changes", "cause"), [({"seed": 1}, "differs in: seed"), ({"max_queries": 99}, "can only grow")]
)
def test_another_run_is_refused_and_changes_nothing(tmp_path, changes, cause):
    claim(tmp_path)
    before = (tmp_path / "run.json").read_bytes()
    with pytest.raises(InputError, match=cause):
        claim(tmp_path, **changes)
    assert (tmp_path / "run.json").read_bytes() == before


def test_a_users_own_file_is_not_overwritten(tmp_path):
    (tmp_path / "result.json").write_text("mine")
    with pytest.raises(InputError, match=r"already holds result\.json"):
        claim(tmp_path)
    with pytest.raises(InputError, match="as a folder"):
        claim(tmp_path / "result.json")


def test_a_folder_in_use_is_refused(tmp_path):
    with run_folder(tmp_path, IDENTITY, 100, []), pytest.raises(InputError, match="Another command"):
        claim(tmp_path)


def test_the_default_folder_is_the_same_for_the_same_run_only(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert claim(None).path == claim(None).path != claim(None, seed=1).path


def test_a_model_is_known_by_its_function_and_not_its_name():
    def hashed(name="a", **options):
        return Victim(mlp((3, 4, 2), **options), name).fingerprint

    assert hashed() == hashed("b")
    assert len({hashed(), hashed(seed=1), hashed(slope=0.1), hashed(dtype=torch.float64)}) == 4


@pytest.mark.parametrize("ran", [False, True])
def test_a_larger_budget_binds_only_once_something_ran_under_it(tmp_path, ran):
    claim(tmp_path)
    with pytest.raises(KeyError), run_folder(tmp_path, IDENTITY, None, ["rounds"]):
        if ran:
            (tmp_path / "rounds").mkdir()
            (tmp_path / "rounds/queries.txt").touch()
        raise KeyError
    with pytest.raises(InputError, match="can only grow") if ran else nullcontext():
        claim(tmp_path)
