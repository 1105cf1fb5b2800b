"""What is asked of a cluster, and the files that describe one."""

import shlex
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from ray.autoscaler._private.util import prepare_config, validate_config

from extractlab.actors.allocation import allocate, check_workers
from extractlab.errors import InputError, RunError
from extractlab.runtime.capacity import Capacity, Resources, still_to_come
from extractlab.runtime.patience import WAIT_VARIABLE, Patience

ROOT = Path(__file__).parents[2]
PROVIDER_KEYS = {  # Ray's schema lets a misspelt one pass
    "cluster.yaml": {"type", "region", "cache_stopped_nodes"},
    "cluster-local.yaml": {"type", "head_ip", "worker_ips"},
}


def prepared(name):
    return prepare_config(yaml.safe_load((ROOT / name).read_text()))


@pytest.mark.parametrize("name", PROVIDER_KEYS)
def test_a_cluster_file_is_valid_installs_the_project_and_shares_one_mlflow(name):
    file = prepared(name)
    validate_config(file)
    assert set(file["provider"]) == PROVIDER_KEYS[name]
    assert all((ROOT / source).exists() for source in file["file_mounts"].values())
    head, worker = (
        "\n".join([*file[f"{kind}_setup_commands"], *file[f"{kind}_start_ray_commands"]])
        for kind in ("head", "worker")
    )
    for script in (head, worker):
        subprocess.run(["bash", "-n"], input=script, text=True, check=True)  # only reads it
        assert "~/extractlab-source[onnx]" in shlex.split(script)
        assert "EXTRACTLAB_JOBS=/mnt/shared/" in script
    assert (head.count("mlflow server"), worker.count("mlflow server")) == (1, 0)
    assert "MLFLOW_TRACKING_URI=http://$RAY_HEAD_IP:5000" in worker
    assert "--dashboard-host=127.0.0.1" in head
    assert file["auth_mode"] == "token"


def test_the_cloud_file_grows_from_a_cpu_head_to_gpu_workers():
    file, worker = prepared("cluster.yaml"), Resources(4, 1)
    assert file["available_node_types"][file["head_node_type"]]["resources"] == {"CPU": 0}
    assert still_to_come(file, []) == [worker] * 8
    assert still_to_come(file, [worker] * 3) == [worker] * 5
    assert still_to_come(file | {"max_workers": 2}, [worker]) == [worker]


def test_machines_of_ones_own_count_before_they_join_and_not_twice_after():
    file = prepared("cluster-local.yaml")
    assert still_to_come(file, []) == [Resources(1)] * 2
    assert still_to_come(file, [Resources(16, 2)] * 2) == []


def test_a_gpu_that_the_driver_holds_is_named_as_the_reason():
    capacity = Capacity((Resources(8, 0.5), Resources(16)), has_gpus=True, driver=Resources(0, 0.5))
    assert capacity.shortfall("A trial", Resources(1, 0.5)) is None
    assert "driver holds 0 CPU and 0.5 GPU" in capacity.shortfall("A trial", Resources(1, 1))


@given(st.lists(st.tuples(st.integers(0, 8), st.integers(0, 3)), min_size=1, max_size=4), st.integers(1, 40))
def test_all_actors_fit_at_once_unless_the_request_is_refused(shapes, workers):
    has_gpus = any(cpus and gpus for cpus, gpus in shapes)
    capacity = Capacity(tuple(Resources(*shape) for shape in shapes), has_gpus)
    cores = sum(cpus for cpus, gpus in shapes if gpus or not has_gpus)
    if workers > 4 * cores:
        with pytest.raises(InputError):
            check_workers(capacity, workers)
    else:
        check_workers(capacity, workers)
    if not cores:
        with pytest.raises(RunError):
            allocate(capacity, workers, 3)
        return
    plan = allocate(capacity, workers, 3)
    need = plan.need
    assert (plan.workers, bool(need.gpus)) == (min(workers, 4 * cores), has_gpus)
    room = sum(
        min(int(cpus / need.cpus), gpus * int(1 / need.gpus) if has_gpus else 999) for cpus, gpus in shapes
    )
    assert room >= plan.workers + min(3, plan.workers)


def test_promised_workers_that_never_come_end_the_wait_with_the_reason(monkeypatch):
    need, promised = Resources(1, 0.25), Capacity((Resources(0), Resources(4, 1)), True, coming=1)
    assert Patience().overdue(promised, "A trial", need) is None
    monkeypatch.setenv(WAIT_VARIABLE, "0")
    assert "none has started in 0 minutes" in Patience().overdue(promised, "A trial", need)
    assert Patience().overdue(replace(promised, coming=0), "A trial", need) is None
    monkeypatch.setenv(WAIT_VARIABLE, "soon")
    with pytest.raises(InputError, match=WAIT_VARIABLE):
        Patience()


@pytest.mark.parametrize("name", PROVIDER_KEYS)
def test_the_head_needs_no_further_permission_and_keeps_sqlite_off_the_shared_disk(name):
    file = prepared(name)
    (server,) = (each for each in file["head_start_ray_commands"] if "mlflow server" in each)
    assert "sqlite:///$HOME/" in server
    assert "resolve:ssm" not in str(file)
    assert ("--allowed-hosts" in server) == (file["provider"]["type"] == "local")
