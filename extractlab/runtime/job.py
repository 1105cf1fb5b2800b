"""Makes a command fit to run as a job on a cluster: it joins that cluster, and its results outlive it."""

import os
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from extractlab.errors import InputError
from extractlab.runtime.address import local_cluster

FOLDER_VARIABLE = "EXTRACTLAB_JOBS"
DEFAULT_FOLDER = "~/extractlab-jobs"
UPLOADS = "working_dir_files"  # where Ray unpacks --working-dir, until the job ends
INPUTS = ("--model", "--data", "--data-root")


def as_job(command: str, *defaults: str) -> None:
    """Turn this script's arguments into `extractlab COMMAND`'s, and move to where results are kept."""
    arguments = [*defaults, *sys.argv[1:]]
    if "--help" not in arguments:
        arguments = _with_absolute_inputs(command, arguments)
        try:
            _enter_results_folder()
        except InputError as error:
            print(f"Error: {error}", file=sys.stderr)
            sys.exit(2)
        # `ray submit` only runs a script over SSH, and tells it nothing of the cluster.
        if address := os.environ.get("RAY_ADDRESS") or local_cluster():
            os.environ["RAY_ADDRESS"] = address
        ray = f"Ray: {address}" if address else "No cluster runs here, so Ray is private"
        print(f"Relative outputs are in {Path.cwd()} on {socket.gethostname()}. {ray}.", file=sys.stderr)
    sys.argv = ["extractlab", command, *arguments]


def _with_absolute_inputs(command: str, arguments: Sequence[str]) -> list[str]:
    """Give inputs in the job's first folder absolute paths. Others are looked for beside the results."""
    words = [part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word])]
    absolute = []
    for flag, word in zip(["", *words], words, strict=False):
        # os.path, because a Path raises on a word that is too long to be a name.
        is_spec = command == "sweep" and flag not in ("--out", "--cache") and os.path.isfile(word)  # noqa: PTH113
        is_input = flag in INPUTS and os.path.exists(word)  # noqa: PTH110
        is_input |= flag == "--arch" and os.path.isfile(word.rpartition(":")[0])  # noqa: PTH113
        absolute.append(str(Path(word).absolute()) if is_spec or is_input else word)
    return absolute


def _enter_results_folder() -> None:
    """Change to a folder that outlives the job, which Ray's upload of --working-dir does not."""
    start = Path.cwd()
    name = os.environ.get(FOLDER_VARIABLE) or (DEFAULT_FOLDER if UPLOADS in start.parts else start)
    folder = Path(name).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
    except OSError as error:
        raise InputError(
            f"Cannot keep results in {folder}: {error.strerror}. Set {FOLDER_VARIABLE} to another folder."
        ) from error
    sys.path.append(str(start))  # for the module of --arch
