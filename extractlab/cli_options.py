"""The options that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from extractlab.errors import InputError

if TYPE_CHECKING:
    from extractlab.workflows.opening import Sources

MODEL_HELP = "A state dict, an ONNX or torch.export file, or an MLflow model URI."
DATA_HELP = "An .npz, CSV or Parquet file, a folder of images for each class, or a data set's name."


def _reading(text: str, *names: str, default: str | bool = False) -> Any:
    return typer.Option(*names, help=text, show_default=default, rich_help_panel="Reading the model and data")


Seed = Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The same seed gives the same results.")]
Workers = Annotated[
    int, typer.Option(min=0, help="Ray actors for the extraction; 0 runs it in this process.")
]
Out = Annotated[
    Path | None, typer.Option(help="The output folder. Give it again to resume.", show_default="under runs/")
]
Target = Annotated[str | None, _reading("The column of a table that holds the labels.")]
Arch = Annotated[str | None, _reading("A torchvision model, or package.module:factory.")]
Activation = Annotated[str | None, _reading("Of an MLP, such as tanh or leaky-relu:0.1.", default="relu")]
Mean = Annotated[str | None, _reading("Subtracted from each channel or feature: .485,.456,.406")]
Std = Annotated[str | None, _reading("Divides each after that: .229,.224,.225")]
Scale = Annotated[float | None, _reading("Divides raw values first.", default="255 for uint8 images, else 1")]
Layout = Annotated[str | None, _reading("What the model takes: NCHW, NHWC or flat.", default="detected")]
Outputs = Annotated[str | None, _reading("logits, log-probabilities or probabilities.", default="detected")]
TrustPickle = Annotated[
    bool, _reading("Load a file that can run code. Only if you trust it.", "--trust-pickle")
]


def sources(
    model: str | None,
    data: str | None,
    target: str | None,
    arch: str | None,
    activation: str | None,
    mean: str | None,
    std: str | None,
    scale: float | None,
    layout: Any,
    outputs: Any,
    trust_pickle: bool,
) -> "Sources":
    from extractlab.models.options import ModelOptions
    from extractlab.workflows.opening import Sources

    options = ModelOptions(
        arch,
        activation,
        _numbers("--mean", mean),
        _numbers("--std", std),
        scale,
        layout,
        outputs,
        trust_pickle,
    )
    return Sources(model, data, target, options)


def _numbers(flag: str, text: str | None) -> tuple[float, ...] | None:
    if text is None:
        return None
    try:
        return tuple(map(float, text.strip("[]() ").split(",")))
    except ValueError as error:
        raise InputError(
            f"{flag} must be numbers with commas between, such as .5,.5,.5, not {text!r}."
        ) from error
