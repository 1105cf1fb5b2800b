"""Replays a step of many small kernels as one CUDA graph, so that the GPU does not wait for Python."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

Step = Callable[..., Sequence[Tensor]]

PLAIN_CALLS = 3  # before a recording. They let cuDNN and cuBLAS choose kernels and allocate their workspaces


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


class Replayed:
    """A step on CUDA tensors that is recorded once for each shape of its inputs, and then replayed.

    A replay launches the same kernels, so its numbers are those of the step itself. The step must not read a
    tensor's value in Python or draw random numbers, and all that differs between calls must be in its inputs
    or in tensors that are changed in place. The next call overwrites the outputs.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self._calls: Counter[tuple[torch.Size, ...]] = Counter()
        self._recordings: dict[tuple[torch.Size, ...], _Recording] = {}

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        shapes = tuple(each.shape for each in inputs)
        self._calls[shapes] += 1
        if self._calls[shapes] <= PLAIN_CALLS:
            return self._run(inputs)
        if shapes not in self._recordings:
            self._recordings[shapes] = self._record([each.clone() for each in inputs])
        recording = self._recordings[shapes]
        for place, value in zip(recording.inputs, inputs, strict=True):
            place.copy_(value)
        recording.graph.replay()
        return recording.outputs

    def _run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        device = inputs[0].device
        own, callers = _recording_stream(device), torch.cuda.current_stream(device)
        own.wait_stream(callers)
        with torch.cuda.stream(own):
            outputs = self._step(*inputs)
        callers.wait_stream(own)
        return outputs

    def _record(self, inputs: Sequence[Tensor]) -> _Recording:
        graph, stream = torch.cuda.CUDAGraph(), _recording_stream(inputs[0].device)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            return _Recording(graph, inputs, self._step(*inputs))


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """The default stream cannot be recorded. All steps share one other, as each holds a workspace."""
    return torch.cuda.Stream(device)
