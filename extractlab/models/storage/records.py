"""What the stored forms of networks are made of: strict records, and tensors as safetensors bytes."""

from collections.abc import Mapping
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field
from safetensors.torch import load, save
from torch import Tensor

LARGEST_SIZE = 2**24  # of a row or a layer. A record must not be able to ask for any amount of memory.
Size = Annotated[int, Field(ge=1, le=LARGEST_SIZE)]


class StoredRecord(BaseModel):
    """The base of the records in manifests and metadata, which are read as untrusted input."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def pack(tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """The bytes of a safetensors file that holds `tensors`."""
    # Copies, since safetensors refuses tied weights.
    return save(
        {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}, metadata
    )


def unpack(data: bytes, prefix: str) -> dict[str, Tensor]:
    """The packed tensors whose names start with `prefix`, without it. Copies, as alignment sways rounding."""
    found = load(data).items()
    return {name.removeprefix(prefix): tensor.clone() for name, tensor in found if name.startswith(prefix)}
