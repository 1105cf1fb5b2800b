"""Runs the checks of benchmarks/gpu.py, at a small size, on the pretend GPU. Prints their figures as JSON."""

import json
import sys
from functools import partial
from pathlib import Path

sys.modules["ray"] = sys.modules["mlflow"] = None  # importing either now fails, as on a bare GPU machine
ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT / "benchmarks"), str(ROOT / "tests" / "cryptanalysis")]

import gpu  # noqa: E402
from pretend_gpu import DEVICE, Counts  # noqa: E402
from wide_settings import AS_IF_WIDE, WIDTHS  # noqa: E402

from extractlab.attacks.students import denoiser  # noqa: E402

denoiser.RESTORER_STEPS = 20
SMALL = gpu.Size(rows=96, epochs=2, queries=80, architectures=("mlp", "cnn"))
SLOW = ("attack cryptanalytic", "weight fitting to an exact copy")
checks = [check for check in gpu.checks(SMALL) if not check.name.startswith(SLOW)]
checks.append(gpu.Check("attack cryptanalytic as if wide", partial(gpu.extracted, WIDTHS, AS_IF_WIDE), 1e-3))
found = {}
for check in checks:
    expected, before = check.run("cpu").figures, Counts.rows_fetched
    difference = float((check.run(str(DEVICE)).figures - expected).abs().max())
    found[check.name] = {
        "within": difference <= check.tolerance,
        "least": float(expected.min()),
        "rows_fetched": Counts.rows_fetched - before,
    }
print(json.dumps(found))
