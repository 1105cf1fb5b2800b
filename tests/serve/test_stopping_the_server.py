"""The real command on a Ray of its own, stopped as a supervisor stops it."""

import http.client
import signal
import subprocess
import sys
from contextlib import closing, suppress

import httpx
import psutil

from extractlab.serve.keys import add_key

BODY = b'{"input": [1, 1, 1, 1, 1, 1, 1, 1]}'


def test_sigterm_to_every_process_finishes_requests_and_answers_503_to_new_ones(bundle_folder, tmp_path):
    headers = {"X-API-Key": add_key(keys := tmp_path / "keys.txt", "alice", 10**6)}
    command = [sys.executable, "-m", "extractlab", "serve", bundle_folder, "--port", "0", "--keys", keys]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = httpx.URL(server.stdout.readline().split()[-1])
            family = [process := psutil.Process(server.pid), *process.children(recursive=True)]
            with (
                closing(http.client.HTTPConnection(url.host, url.port, timeout=120)) as in_flight,
                httpx.Client(base_url=url, headers=headers, timeout=120, trust_env=False) as client,
            ):
                in_flight.request("POST", "/predict", BODY[:9], headers | {"Content-Length": len(BODY)})
                assert client.post("/predict", content=BODY).status_code == 200
                assert client.get("/nowhere").status_code == 404
                for process in family:
                    with suppress(psutil.NoSuchProcess):
                        process.send_signal(signal.SIGTERM)
                while (answer := client.post("/predict", content=BODY)).status_code == 200:
                    pass
                assert (answer.status_code, answer.headers["Retry-After"]) == (503, "1")
                assert client.get("/v2/health/ready").status_code == 503
                server.terminate()  # as `timeout` does, which signals the command and then its group
                in_flight.send(BODY[9:])
                assert in_flight.getresponse().status == 200
            assert server.wait(120) == 143
        finally:
            server.kill()
    assert not psutil.wait_procs(family[1:], timeout=60)[1]
