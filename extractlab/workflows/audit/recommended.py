"""The bundle that an audit leaves: the way to serve the model that its verdict recommends."""

import shlex
from pathlib import Path

from extractlab.analysis.comparison import Option
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.penalty import Penalty
from extractlab.errors import InputError
from extractlab.workflows.bundling import Protection, earlier_bundle, leave_bundle, origin_of
from extractlab.workflows.subject import Subject

BUNDLE_FOLDER = "bundle"


def leave_recommended(
    subject: Subject, option: Option | None, penalty: Penalty | None, seed: int, folder: Path
) -> str:
    """Write the bundle for `option`, and return the verdict's paragraph: where it is, or why not."""
    folder /= BUNDLE_FOLDER
    protection = _protection(option)
    origin = origin_of(subject, protection, seed)
    try:
        if earlier_bundle(folder, origin) is None:
            leave_bundle(folder, subject, protection, penalty, origin)
    except InputError as error:  # the audit's findings hold without it
        return f"This audit left no bundle to serve. {error}"
    serves = "labels only" if option is None or protection.labels_only else option.name
    role = "The recommended bundle" if option else "The bundle that gives away least"
    return (
        f"{role} is in {folder}, and serves {serves}. Host it, with --keys for the query budget: "
        f"extractlab serve {shlex.quote(str(folder))}"
    )


def _protection(option: Option | None) -> Protection:
    """How to serve `option`. Where nothing helps, the verdict falls back on labels only."""
    if option is None or option.labels_only:
        return Protection(UNDEFENDED, labels_only=True)
    return Protection(option.defense)
