"""Limits and messages for reading a file that anyone may have written."""

import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from extractlab.errors import InputError

# torchvision's largest classifier has 2.4 GiB of weights, and Adam's state triples a checkpoint.
MAX_MODEL_BYTES = 16 * 2**30
MULTI_LABEL = (
    "Multi-label models are not supported. To audit one tag, give a function that returns its column alone."
)
SAVE_HINT = "Save it with torch.save(model.state_dict(), 'model.pt')."


def check_size(source: object, size: int, limit: int = MAX_MODEL_BYTES) -> None:
    """Refuse `source` if it would take more than `limit` bytes."""
    if size > limit:
        raise InputError(
            f"{source} would take {size / 2**30:,.1f} GiB, and the limit is {limit / 2**30:.0f} GiB. "
            "Save the weights alone, or load the model yourself and give it to extractlab.audit in Python."
        )


@contextmanager
def reading(path: object, what: str) -> Iterator[None]:
    """Report any failure in the block as `path` being damaged or not `what`.

    Loaders have no error types of their own: damage surfaces as almost anything.
    """
    try:
        yield
    except InputError:
        raise
    except PermissionError as error:
        raise InputError(f"{path} may not be read. Change its permissions.") from error
    except Exception as error:
        raise InputError(
            f"{path} is damaged or not {what} ({first_line(error)}). Copy or save it again."
        ) from error


def require_extra(model: object, library: str, *modules: str) -> None:
    """Refuse `model` unless the `modules` are installed. The first has the name of the `library`'s extra."""
    if not all(map(find_spec, modules)):
        raise InputError(f"{model} needs {library}. Install it with: pip install 'extractlab[{modules[0]}]'")


def untrusted(path: object, what: str, instead: str) -> InputError:
    """The refusal of a file that is `what`, and can run code. `instead` is a way round it without trust."""
    return InputError(
        f"{path} is {what}. Reading it can run code, so extractlab does not unpickle it. "
        f"If you trust the file, add --trust-pickle. {instead}".rstrip()
    )


def missing_code(path: Path, error: Exception) -> InputError:
    """The refusal of a trusted pickle that names code which cannot be imported."""
    return InputError(
        f"{path} needs code that cannot be imported here: {error}. "
        "Run from the folder that holds it, or save the state dict and give --arch."
    )


def free_text_error(columns: Iterable[str]) -> InputError:
    return InputError(
        f"These columns hold free text, which is not supported: {', '.join(columns)}. If the model does not "
        "read them, remove them from the data. Otherwise give the classifier behind its text encoder, with "
        "the encoded rows as --data."
    )


def first_line(error: BaseException) -> str:
    """What another library's error says, short enough to quote."""
    line = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return textwrap.shorten(line, 200, placeholder=" ...").rstrip(".")
