import ast
import ipaddress
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import ray

import extractlab
from extractlab.runtime import ray_session, temporary_environment

BUSY_SESSION = """
import time, ray
from extractlab.runtime import ray_session

@ray.remote
class Busy:
    def start(self): print("noise from a worker")
    def work(self): time.sleep(600)

with ray_session():
    actor = Busy.remote()
    ray.get(actor.start.remote())
    print("ready", flush=True)
    ray.get(actor.work.remote())
"""

SERVING_SESSION = """
import time, ray
from extractlab.runtime import ray_session
from extractlab.runtime.watchdog import while_ray_lives

def clean_up():
    while True:
        ray.experimental.internal_kv._internal_kv_put(b"key", b"value")
        time.sleep(0.02)

with ray_session():
    try:
        print("ready", flush=True)
        time.sleep(600)
    finally:
        while_ray_lives(clean_up)
"""

# Loaded by every Python process under test. It notes the hosts that each one turns to.
WATCHER = """
import os, sys

def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        note = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        note = arguments[0]
    elif event == "open" and str(arguments[0]).endswith("ray_bootstrap_config.yaml"):
        note = "bootstrap" if "dashboard" in sys.argv[0] else None
    else:
        return
    if note:
        with open(os.environ["WATCH_LOG"], "a") as log:
            print(note, file=log)

sys.addaudithook(watch)
"""

# Ray looks for its bootstrap file just before it would probe the metadata addresses.
WATCHED_SESSION = """
import os, pathlib, time, ray
from extractlab.runtime import ray_session

before = dict(os.environ)
with ray_session():
    assert ray.get(ray.remote(lambda: os.environ["HOME"]).remote()) == before["HOME"]
    while "bootstrap" not in pathlib.Path(os.environ["WATCH_LOG"]).read_text():
        time.sleep(0.1)
    time.sleep(1)
assert {name: os.environ[name] for name in before} == before
"""


def is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def private_ray_names(source):
    """The dotted names from Ray, imported or reached from `ray`, that have a private part."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute):
            names.append(ast.unparse(node))
    return [name for name in names if re.match(r"ray(\.\w+)*\.(_[a-z]|internal_kv)", name)]


def test_one_file_alone_uses_rays_private_modules():
    package = Path(extractlab.__file__).parent
    users = [path for path in package.rglob("*.py") if private_ray_names(path.read_text("utf-8"))]
    assert users == [package / "runtime/ray_internals.py"]


def test_a_session_inside_another_leaves_ray_running(ray_cluster):
    with ray_session():
        pass
    assert ray.get(ray.put(7)) == 7


def test_the_environment_is_put_back_after_an_error(monkeypatch):
    monkeypatch.setenv("KEPT", "before")
    with pytest.raises(KeyError), temporary_environment({"KEPT": "during", "ADDED": "during"}):
        raise KeyError
    assert os.environ["KEPT"] == "before"
    assert "ADDED" not in os.environ


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_private_ray_is_quiet_listens_on_loopback_and_ends_with_its_driver(number):
    code = f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{BUSY_SESSION}"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as driver:
        try:
            assert driver.stdout.readline() == "ready\n"
            family = psutil.Process(driver.pid).children(recursive=True)
            pids = {driver.pid, *(process.pid for process in family)}
            hosts = {c.laddr.ip for c in psutil.net_connections() if c.pid in pids and c.status == "LISTEN"}
            assert "raylet" in {process.name() for process in family if is_alive(process)}
        finally:
            driver.send_signal(number)
        assert driver.wait(timeout=60) == (143 if number == signal.SIGTERM else -number)
        assert [process for process in family if is_alive(process)] == []
        assert driver.stdout.read() == ""
    assert hosts
    assert all(map(is_loopback, hosts))


@pytest.mark.parametrize(("killed", "status"), [("raylet", 1), ("group", 143)])
def test_a_driver_ends_when_its_ray_does(killed, status):
    """Its clean-up asks Ray's control store, which would hold it for a minute and then abort it."""
    with subprocess.Popen(
        [sys.executable, "-c", SERVING_SESSION],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as driver:
        try:
            assert driver.stdout.readline() == "ready\n"
            children = psutil.Process(driver.pid).children()
            if killed == "group":
                os.killpg(driver.pid, signal.SIGTERM)
            else:
                next(child for child in children if child.name() == killed).kill()
            errors = driver.communicate(timeout=120)[1]
        finally:
            driver.kill()
    assert driver.returncode == status
    assert ("Ray's raylet has died" in errors) == (killed == "raylet")
    if killed == "raylet":
        assert Path(re.search(r"Its logs are in (\S+)\. Run", errors)[1], "raylet.out").exists()
    assert not any(map(is_alive, children))


def test_a_private_ray_turns_to_no_other_host_and_leaves_the_home_alone(tmp_path):
    """Runs where there is only loopback, so that nothing could leave even if the guard were broken."""
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"], capture_output=True).returncode:
        pytest.skip("needs unshare, ip and the right to make a network namespace")
    home, log = tmp_path / "home", tmp_path / "hosts"
    home.mkdir()
    log.touch()
    (tmp_path / "sitecustomize.py").write_text(WATCHER)
    environment = {"PATH": os.environ["PATH"], "HOME": home, "PYTHONPATH": tmp_path, "WATCH_LOG": log}
    subprocess.run(
        [*isolated, sys.executable, "-c", WATCHED_SESSION], env=environment, check=True, timeout=120
    )
    hosts = set(log.read_text().split()) - {"bootstrap", "localhost"}
    assert all(map(is_loopback, hosts)), hosts
    assert list(home.iterdir()) == []
