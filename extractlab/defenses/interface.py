"""What every defense is: its settings, and a function from the signals of some rows to what is served."""

from abc import abstractmethod
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from extractlab.defenses.composition import DEFAULT_FLOOR
from extractlab.defenses.signals import PROXY_SIGNALS, Served, Signal, Signals
from extractlab.errors import InputError

# Manifests and results.csv list these settings for every defense, at these values where it lacks them.
STORED_SETTINGS = {
    "floor": DEFAULT_FLOOR,
    "temperature": 1.0,
    "gate": 1.0,
    "enforcement": 1.0,
    "min_strength": 0.0,
    "sacrifice": 0.0,
    "gamma": 0.2,
    "input_step": 0.0,
}
Priced = Literal["always", "if affordable", "never"]


def from_zero() -> Any:
    """A setting that is off at 0. A setting's description completes the sentence "It must be ..."."""
    return Field(default=0.0, ge=0, description="a finite number, 0 or more")


class Defense(BaseModel):
    """A way to answer. The fields are its settings, all numbers; docs/defenses.md says what each does.

    An answer depends on its row alone, so two defenses that keep the label serve the very same labels.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", strict=True, allow_inf_nan=False, validate_default=True
    )

    name: ClassVar[str]  # in flags, sweep files and results
    title: ClassVar[str]  # in reports
    version: ClassVar[int] = 1  # raise it whenever its answers change, or stored results are reused
    strength_phrase: ClassVar[str] = "at strength {:g}"  # follows the title
    # Either of these two may be a property, where it depends on the settings.
    needs: ClassVar[frozenset[Signal]] = frozenset()  # the signals that it reads, beside the logits
    keeps_top_class: ClassVar[bool] = False  # `serve` promises the top class of the logits that it is given
    # Its answers do not show where a margin crosses any level but 0. Otherwise a thief can search at another
    # level, which the guard does not meter, and an audit credits the guard with nothing.
    hides_margins: ClassVar[bool] = False
    # A thorough audit tries each of these, and `defend` takes the first unless it is given one.
    usual_strengths: ClassVar[tuple[float, ...]] = ()
    # Harm stops growing with the strength, so `defend` may choose one at which every row is at its limit.
    saturates: ClassVar[bool] = False
    # Whether an audit prices it, at the first of its strengths that clients can afford, and may recommend it.
    priced: ClassVar[Priced] = "if affordable"

    strength: float = from_zero()
    input_step: float = from_zero()  # the pipeline first rounds inputs to multiples of this

    @abstractmethod
    def serve(self, signals: Signals) -> Served:
        """The answers for rows whose logits are finite, and whose signals hold all that it `needs`."""

    def predicted_cost(self, signals: Signals, y: Tensor) -> float | None:
        """The share of rows whose true label, (n,), it should lose. None if no closed form gives that."""
        return 0.0 if self.keeps_label else None

    def __call__(self, signals: Signals) -> Served:
        _check_logits(signals.logits)
        return self.serve(signals)

    @property
    def keeps_label(self) -> bool:
        """Whether the served label is promised to be the undefended model's. Rounded inputs break that."""
        return self.keeps_top_class and not self.input_step

    @property
    def needs_proxy(self) -> bool:
        return bool(self.needs & PROXY_SIGNALS)

    @property
    def settings(self) -> dict[str, float]:
        """The settings beside the strength, with those that every stored defense lists."""
        return STORED_SETTINGS | self.model_dump(exclude={"strength"})

    @property
    def changed_settings(self) -> dict[str, float]:
        """The settings that are not at their defaults."""
        fields = type(self).model_fields
        return {
            name: value
            for name, value in self.settings.items()
            if name in fields and value != fields[name].default
        }

    @property
    def variant(self) -> str:
        """The changed settings as text, such as "temperature=4"."""
        return " ".join(f"{name}={value:.15g}" for name, value in self.changed_settings.items())

    @property
    def revision(self) -> list[str]:
        """What its version adds to the name of a stored result, which is nothing for version 1."""
        return [] if self.version == 1 else [f"v{self.version}"]

    @property
    def description(self) -> str:
        """The defense's name in a report, such as "ADS-C at strength 3 (gate=0.5)"."""
        shows_strength = self.strength or self.usual_strengths
        text = f"{self.title} {self.strength_phrase.format(self.strength)}" if shows_strength else self.title
        return f"{text} ({', '.join(self.variant.split())})" if self.variant else text

    def with_settings(self, **settings: float) -> "Defense":
        return type(self)(**self.model_dump() | settings)


def _check_logits(logits: Tensor) -> None:
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise InputError(f"A defense needs logits (n, K) of two or more classes, not {tuple(logits.shape)}.")
    if not logits.amax(dim=1).isfinite().all():
        raise InputError("The victim's logits hold NaN or infinity. Scale the inputs as in its training.")
