"""Times `extractlab --help`, beside a Python that only imports the libraries that draw it."""

import statistics
import subprocess
import sys
import time

TARGET_SECONDS, REPEATS = 1.0, 7
COMMANDS = {"help": ["-m", "extractlab", "--help"], "bare": ["-c", "import typer.rich_utils"]}


def seconds(arguments: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main() -> None:
    rounds = [[seconds(command) for command in COMMANDS.values()] for _ in range(REPEATS)]
    own, bare = map(statistics.median, zip(*rounds, strict=True))
    print(f"--help: {own:.2f} s (target: under {TARGET_SECONDS:g}), {own / bare:.2f} times the bare imports")
    sys.exit(own >= TARGET_SECONDS)


if __name__ == "__main__":
    main()
