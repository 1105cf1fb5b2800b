"""What a bundle will cost honest clients, as measured on held-out rows before any client has called."""

from dataclasses import asdict, dataclass, replace

from extractlab.analysis.wording import percent, points
from extractlab.data.dataset import Dataset
from extractlab.defenses.bundle import Bundle
from extractlab.defenses.methods.ads_c import AdsC
from extractlab.defenses.methods.none import UNDEFENDED
from extractlab.evaluation.metrics import CONFIDENT, ServedQuality, served_quality


@dataclass(frozen=True)
class Cost:
    """What a bundle's answers cost honest clients, beside the undefended model's."""

    rows: int
    undefended: ServedQuality
    served: ServedQuality
    labels_only: bool
    labels_changed: int  # from the undefended victim's, by all steps together
    changed_by: dict[str, int]  # each step that is on, against the labels before it
    formula: float | None  # the accuracy lost to the defense itself, by its closed form, if it can be any

    @property
    def metrics(self) -> dict[str, float]:
        """The figures for MLflow, named as the columns of results.csv."""
        metrics = {
            "victim_accuracy": self.undefended.accuracy,
            "served_accuracy": self.served.accuracy,
            "labels_changed": float(self.labels_changed),
        }
        if self.formula is not None:
            metrics["predicted_cost"] = self.formula
        if not self.labels_only:
            metrics["served_kl"] = self.served.kl
            for name in ("calibration_error", "low_confidence_share"):
                metrics[name] = asdict(self.served)[name]
                metrics[f"victim_{name}"] = asdict(self.undefended)[name]
        return metrics

    def table(self) -> list[str]:
        sides = (self.undefended, self.served)
        rows = {
            f"Predicted cost, on {self.rows:,} held-out rows": ["Undefended", "Served"],
            "  Accuracy": [percent(side.accuracy) for side in sides],
            "  Labels changed": ["", f"{self.labels_changed:,}"],
            **{f"    by {step}": ["", f"{count:,}"] for step, count in self.changed_by.items()},
        }
        if not self.labels_only:
            rows |= {
                "For clients who read probabilities": ["", ""],
                "  Served KL": [f"{side.kl:.3f}" for side in sides],
                "  Calibration error": [f"{side.calibration_error:.3f}" for side in sides],
                f"  Answers below {CONFIDENT} confidence": [
                    percent(side.low_confidence_share) for side in sides
                ],
            }
        return [f"{name:<42}{before:>10}{after:>10}".rstrip() for name, (before, after) in rows.items()]

    def remarks(self) -> list[str]:
        remarks = []
        if self.labels_only:
            remarks.append("Clients who read probabilities lose them: none are served.")
        if self.formula is not None:
            remarks.append(
                f"The closed form puts the defense's cost at {points(self.formula)} of accuracy. It credits "
                "no changed label that turns out right."
            )
        return remarks


def predict_cost(bundle: Bundle, rows: Dataset, secret: bytes) -> Cost:
    defense, pipeline, bare = bundle.defense, bundle.pipeline(secret), Bundle(bundle.victim, UNDEFENDED, None)
    clean, signals = bare.pipeline().signals(rows.x), pipeline.signals(rows.x)
    served, unrounded = defense(signals), defense.with_settings(input_step=0.0)
    original, final = clean.logits.argmax(dim=1), served.probabilities.argmax(dim=1)
    steps = {}
    if bundle.bounds:
        steps["the bounds"] = replace(bare, bounds=bundle.bounds).answer(rows.x).labels
    if defense.input_step:
        steps["input rounding"] = signals.logits.argmax(dim=1)
    if not unrounded.keeps_label:
        steps["the relaxation" if isinstance(defense, AdsC) else "the defense"] = final
    before = [original, *steps.values()]
    return Cost(
        rows=len(rows),
        undefended=served_quality(UNDEFENDED(clean), clean.logits, rows.y),
        served=served_quality(served, clean.logits, rows.y),
        labels_only=bundle.labels_only,
        labels_changed=int((final != original).sum()),
        changed_by={
            step: int((now != was).sum()) for (step, now), was in zip(steps.items(), before, strict=False)
        },
        formula=None if unrounded.keeps_label else unrounded.predicted_cost(signals, rows.y),
    )


def limits(bundle: Bundle) -> list[str]:
    """What the bundle does not protect against. It stands beside every cost."""
    defense = bundle.defense.with_settings(input_step=0.0)
    if isinstance(defense, AdsC):
        why = "it never changes a label" if defense.keeps_label else "only its relaxation changes labels"
        lines = [f"ADS-C does nothing against label-only attackers: {why}."]
    elif defense.keeps_label:
        name = "Withholding probabilities" if bundle.labels_only else "Changing only the probabilities"
        lines = [f"{name}, like ADS-C, does nothing against label-only attackers."]
    else:
        lines = ["Label-only attackers get the same labels as honest clients."]
    if bundle.bounds or bundle.defense.input_step:
        lines.append("Bounds and input rounding may hinder extraction, but not a student trained on labels.")
    return [*lines, "Give clients a query budget, and measure what holds with extractlab audit."]
