"""The Tune actor that runs one trial after another."""

import os
import threading
import traceback
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import ray
from ray import tune

from extractlab.runtime.ray_internals import set_process_title

TrialMetrics = Mapping[str, Any]
MetricsCallback = Callable[
    [TrialMetrics], None
]  # a trial calls it with its latest numbers, as often as it likes

LIVE, RESULT, ERROR = "live", "result", "error"  # each report holds one of these
TRACE = "trace"  # beside an error
REPORT_SECONDS = 3


class TrialActor(tune.Trainable):
    """Runs each trial in a thread, so that the work never waits for the driver to take a report."""

    def setup(self, config: dict[str, Any], **given: Any) -> None:
        self._function, self._shared, self._settings = given["function"], given["shared"], given["settings"]
        self._must_restart = False
        self.reset_config(config)

    def __repr__(self) -> str:
        """Ray's dashboard shows this for the actor. Its process is named after the current trial."""
        return f"Trials of {self.config['title']}"

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._name = new_config["name"]
        self._report: dict[str, Any] = {LIVE: {}}
        self._thread = threading.Thread(target=self._run, daemon=True)
        return True

    def step(self) -> dict[str, Any]:
        if self._must_restart:
            os._exit(1)  # Tune starts this trial again, in a new process
        set_process_title(f"ray::Trial {self._name}")
        if self._thread.ident is None:
            self._thread.start()
        self._thread.join(REPORT_SECONDS)
        report = self._report
        # After an error on a GPU, every later call to CUDA in this process may fail too.
        self._must_restart = ERROR in report and bool(ray.get_gpu_ids())
        return {**report, "done": LIVE not in report}

    def _run(self) -> None:
        try:
            result = self._function(self._shared, self._settings[self._name], self._watch)
            self._report = {RESULT: asdict(result)}
        except BaseException as error:
            # Reported, not raised: Tune would run the trial again, as it does for a lost node.
            self._report = {ERROR: f"{type(error).__name__}: {error}", TRACE: traceback.format_exc()}

    def _watch(self, metrics: TrialMetrics) -> None:
        self._report = {LIVE: dict(metrics)}
