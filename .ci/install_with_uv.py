"""Installs what `make setup` would into the running environment, but faster.

uv unpacks PyTorch's gigabytes in parallel, but does not read pip's configuration, so that is handed on.
"""

import ast
import subprocess
import sys

PIP = [sys.executable, "-m", "pip"]
SHARED_OPTIONS = ("index-url", "extra-index-url", "find-links", "constraint")


def pips_options() -> list[str]:
    lines = subprocess.check_output([*PIP, "config", "list"], text=True).splitlines()
    settings = dict(line.split("=", 1) for line in lines)
    options = []
    for name in SHARED_OPTIONS:
        keys = (f"{section}.{name}" for section in (":env:", "install", "global"))  # by precedence
        if key := next((key for key in keys if key in settings), None):
            options += [f"--{name}={value}" for value in ast.literal_eval(settings[key]).split()]
    return options


if __name__ == "__main__":
    subprocess.run([*PIP, "install", "--quiet", "uv"], check=True)
    # Like pip, take the best version from any index, and trust the system's certificates.
    like_pip = ["--index-strategy=unsafe-best-match", "--system-certs", *pips_options()]
    install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", sys.executable]
    sys.exit(subprocess.run([*install, *like_pip, "--editable", ".[dev]"]).returncode)
