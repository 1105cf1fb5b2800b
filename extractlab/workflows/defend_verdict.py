"""The bundle that an audit leaves: the way to serve the model that its verdict recommends."""

import shlex
from dataclasses import fields
from pathlib import Path

from extractlab.analysis.comparison import LABELS_ONLY, Option
from extractlab.analysis.wording import option_name
from extractlab.defenses.interface import Defense
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.defenses.penalty import Penalty
from extractlab.defenses.registry import make_defense
from extractlab.errors import InputError
from extractlab.workflows.audit_subject import Auditee
from extractlab.workflows.defend_bundle import Protection, earlier_bundle, leave_bundle, origin_of

BUNDLE_FOLDER = "bundle"


def leave_recommended(
    subject: Auditee, option: Option | None, penalty: Penalty | None, seed: int, folder: Path
) -> str:
    """Returns the verdict's paragraph on the bundle: where it is, or why there is none."""
    folder /= BUNDLE_FOLDER
    protection = _protection(option)
    origin = origin_of(subject, protection, seed)
    try:
        if earlier_bundle(folder, origin) is None:
            leave_bundle(folder, subject, protection, penalty, origin)
    except InputError as error:  # the audit's findings hold without it
        return f"This audit left no bundle to serve. {error}"
    serves = "labels only" if option is None or protection.labels_only else option_name(option)
    role = "The recommended bundle" if option else "The bundle that gives away least"
    return (
        f"{role} is in {folder}, and serves {serves}. Host it, with --keys for the query budget: "
        f"extractlab serve {shlex.quote(str(folder))}"
    )


def _protection(option: Option | None) -> Protection:
    """Where nothing helps, the verdict falls back on labels only."""
    if option is None or option.defense == LABELS_ONLY:
        return Protection(UNDEFENDED, labels_only=True)
    names = ("defense", *(field.name for field in fields(Defense)[1:]))
    return Protection(make_defense(*(getattr(option.served, name) for name in names)))
