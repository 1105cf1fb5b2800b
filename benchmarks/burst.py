"""Sends a burst of large requests to the demo endpoint, and times its refusals and its health check.

The baseline is the same burst at a bare Serve deployment, which reads and parses every body. Exits with 1 if
a request gets neither an answer nor a 503, if a health check fails, or if one takes longer than the
baseline's whole burst. It needs idle cores.
"""

import argparse
import asyncio
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
from serving import BATCH, KEY, Bare, Call, demo_bundle

from extractlab.runtime import ray_session
from extractlab.serve.deployment import build
from extractlab.serve.hosting import ListenAddress, hosted
from extractlab.serve.settings import EndpointSettings

HEALTH_PAUSE_SECONDS = 0.1
Seconds = dict[str, list[float]]  # of each request, by its status or its error


async def timed(seconds: Seconds, method: str, url: str, **options: Any) -> None:
    """Send one request, on a connection of its own."""
    started = time.perf_counter()
    try:
        async with aiohttp.request(method, url, **options) as response:
            await response.read()
            outcome = str(response.status)
    except (aiohttp.ClientError, TimeoutError) as error:
        outcome = type(error).__name__
    seconds[outcome].append(time.perf_counter() - started)


async def burst(url: str, requests: int, rows: int, health: bool) -> tuple[Seconds, Seconds]:
    """The times of the requests, and of the health checks that were made meanwhile."""
    body, headers = Call(url, rows).request()
    answers, checks, path = defaultdict(list), defaultdict(list), f"{url}/v2/models/digits/infer"
    sent = asyncio.gather(
        *(timed(answers, "POST", path, data=body, headers=headers) for _ in range(requests))
    )
    while health and not sent.done():
        await timed(checks, "GET", f"{url}/v2/health/ready")
        await asyncio.sleep(HEALTH_PAUSE_SECONDS)
    await sent
    return answers, checks


def show(name: str, seconds: Seconds) -> None:
    for outcome, times in sorted(seconds.items()):
        print(
            f"| {name} | {outcome} | {len(times)} | {np.median(times):.2f} | {max(times):.2f} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--rows", type=int, default=BATCH, help="in each, of 512 bytes")
    parser.add_argument("--bundle", type=Path, help="of digits; by default what `extractlab defend` writes")
    options = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (keys := folder / "keys.txt").write_text(f"{KEY} unlimited\n")
        settings = EndpointSettings(models={"digits": options.bundle or demo_bundle(folder)}, keys=keys)
        stack.enter_context(ray_session())
        bare = stack.enter_context(hosted(Bare.bind(), ListenAddress(prefix="/bare")))
        keyed = stack.enter_context(hosted(build(settings), ListenAddress(prefix="/keyed")))
        for url in (bare, keyed):
            Call(url, options.rows).repeat(1)
        print("| Requests | Status | Count | Median, s | Longest, s |\n|---|---|---|---|---|")
        baseline, _ = asyncio.run(burst(bare, options.requests, options.rows, health=False))
        show("To bare Serve", baseline)
        answers, checks = asyncio.run(burst(keyed, options.requests, options.rows, health=True))
        show("To the endpoint", answers)
        show("Its health checks", checks)
    ratio = max(map(max, checks.values())) / max(map(max, baseline.values()))
    print(f"The longest health check / the burst at bare Serve: {ratio:.2f} (target: at most 1)")
    sys.exit(not (set(answers) <= {"200", "503"} and set(checks) == {"200"} and ratio <= 1))


if __name__ == "__main__":
    main()
