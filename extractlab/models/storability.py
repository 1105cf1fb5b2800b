"""Whether a stored victim is the one that was given, and what to do with one that cannot be stored."""

import torch
from torch import Tensor

from extractlab.errors import InputError
from extractlab.models.mlp import feature_scales
from extractlab.models.records import Unstorable
from extractlab.models.victim import Victim
from extractlab.seeds import generator

_MOST_ROWS, _FEWEST_ROWS, _COMPARED_VALUES = 512, 4, 2**16  # so that large pictures are compared on a few
_FAR = 10.0  # spreads from the data, where a bounded activation or a clamp shows itself
# In a probability. The same layers give the same bits; these allow for another memory layout or library.
_ROUNDING = {"float32": 1e-5, "float64": 1e-10}

_TO_ONNX = "torch.onnx.export(model, (rows,), 'model.onnx', dynamic_shapes=({0: 'batch'},))"
_FROM_MODULE = (
    "Save its weights with torch.save(model.state_dict(), 'model.pt') and give that file, with --arch "
    "package.module:factory unless it is a plain MLP. "
    f"Or export it to ONNX, with onnxscript installed: {_TO_ONNX}."
)
_CONVERSIONS = {
    "a scikit-learn": "Convert it to ONNX with skl2onnx, and give that file: "
    "open('model.onnx', 'wb').write(skl2onnx.to_onnx(model, numpy.float32(rows[:1])).SerializeToString()).",
    "a function": "Give the model that it calls, as a state dict with --arch or as an ONNX file, and its "
    "preprocessing as --scale, --mean and --std.",
    "an ONNX": "Export it to ONNX again, in eval mode.",
}


def refusal(victim: Victim, cause: str) -> InputError:
    fix = next((fix for kind, fix in _CONVERSIONS.items() if victim.kind.startswith(kind)), _FROM_MODULE)
    return InputError(
        f"{victim.name}{f', {victim.kind},' if victim.kind else ''} cannot be stored in a bundle, which "
        f"holds no pickle: {cause.rstrip('.')}. {fix}"
    )


def check_same_answers(given: Victim, stored: Victim, rows: Tensor | None) -> None:
    """On some of `rows`, (n, d), or else on N(0, 1), and on rows far from those."""
    count = max(_FEWEST_ROWS, min(_MOST_ROWS, _COMPARED_VALUES // given.input_dim))
    noise = torch.randn(count, given.input_dim, generator=generator(0, "stored"), dtype=torch.float64)
    near = noise if rows is None else rows[:count].double()
    for x in (near, near.mean(dim=0) + _FAR * feature_scales(near) * noise):
        try:
            expected = given.logits(x)
        except Exception:  # a model may refuse what is unlike its data
            if x is near:
                raise
            return
        found, tolerance = stored.logits(x), _ROUNDING[given.precision]
        same = torch.equal(found.argmax(dim=1), expected.argmax(dim=1)) and torch.allclose(
            found.softmax(dim=1), expected.softmax(dim=1), rtol=0, atol=tolerance, equal_nan=True
        )
        if not same:
            raise Unstorable("read back, it answers differently, so it is random or keeps more than weights")
