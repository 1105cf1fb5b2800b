"""What the stored forms of networks are made of: strict records, and tensors as safetensors bytes."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field
from safetensors.torch import load, save
from torch import Tensor

LARGEST_SIZE = 2**24  # of a row or a layer. A record must not be able to ask for any amount of memory.
Size = Annotated[int, Field(ge=1, le=LARGEST_SIZE)]


class Record(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Unstorable(ValueError):
    """A network holds code or state that no record describes."""


def pack(tensors: Mapping[str, Tensor]) -> bytes:
    # Copies, since safetensors refuses tied weights.
    return save({name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()})


def unpack(data: bytes, prefix: str) -> dict[str, Tensor]:
    """Those whose names start with `prefix`, without it. They are copied, since alignment sways rounding."""
    found = load(data).items()
    return {name.removeprefix(prefix): tensor.clone() for name, tensor in found if name.startswith(prefix)}
