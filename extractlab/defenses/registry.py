"""The defenses by name, and how one is made from the settings that a user or a stored file gives."""

from pydantic import ValidationError

from extractlab.defenses.interface import STORED_SETTINGS, Defense
from extractlab.defenses.methods.ads import Ads
from extractlab.defenses.methods.ads_c import AdsC
from extractlab.defenses.methods.ads_clipped import AdsClipped
from extractlab.defenses.methods.coarse import Coarse
from extractlab.defenses.methods.mad import Mad
from extractlab.defenses.methods.modelguard import ModelGuardW
from extractlab.defenses.methods.noise import Noise
from extractlab.defenses.methods.none import NoDefense
from extractlab.defenses.methods.reverse_sigmoid import ReverseSigmoid
from extractlab.defenses.methods.rounding import Rounding
from extractlab.defenses.methods.top_k import TopK
from extractlab.errors import InputError
from extractlab.registry import Registry

DEFENSES: Registry[type[Defense]] = Registry(
    "defense",
    "extractlab.defenses",
    NoDefense,
    Ads,
    AdsC,
    AdsClipped,
    Coarse,
    Rounding,
    TopK,
    Noise,
    ReverseSigmoid,
    Mad,
    ModelGuardW,
)


def make_defense(name: str = NoDefense.name, strength: float = 0.0, **settings: float) -> Defense:
    """The named defense, or one error that names all that is wrong with its settings."""
    kind, problems = DEFENSES.named(name), []
    own = {setting: value for setting, value in settings.items() if setting in kind.model_fields}
    try:
        defense = kind(strength=strength, **own)
    except ValidationError as error:
        for each in error.errors():
            if not each["loc"]:  # the defense's own check of several settings together
                problems.append(f"{name}: {each['msg']}.")
                continue
            setting = str(each["loc"][0])
            subject = f"The strength of {name}" if setting == "strength" else setting
            allowed = kind.model_fields[setting].description
            wrong = f"must be {allowed}, not {each['input']!r}" if allowed else f"is wrong. {each['msg']}"
            problems.append(f"{subject} {wrong}.")
    for setting, value in settings.items():
        if setting not in own and value != STORED_SETTINGS.get(setting):
            takers = [other for other, each in DEFENSES.items() if setting in each.model_fields]
            only = f", only to {', '.join(takers)}" if takers else ""
            problems.append(f"{setting} does not apply to {name}{only}. Leave it out.")
    if problems:
        raise InputError(" ".join(problems))
    return defense


def setting_names() -> list[str]:
    """Every setting that some defense takes, the strength first."""
    own = (setting for kind in DEFENSES.values() for setting in kind.model_fields)
    return list(dict.fromkeys(("strength", *STORED_SETTINGS, *own)))


def usual_defenses() -> list[Defense]:
    """The rivals of ADS-C, at the strengths that comparisons of these defenses usually take."""
    return [kind(strength=strength) for kind in DEFENSES.values() for strength in kind.usual_strengths]
