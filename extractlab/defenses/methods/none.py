"""No defense: the victim's own probabilities, softened if the settings say so."""

from pydantic import Field

from extractlab.defenses.methods.softening import Softening
from extractlab.defenses.signals import Served, Signals


class NoDefense(Softening):
    name = "none"
    title = "No defense"
    priced = "never"
    keeps_top_class = True

    strength: float = Field(default=0.0, ge=0, le=0, description="0, since there is nothing to strengthen")

    @property
    def description(self) -> str:
        return f"Only {', '.join(self.variant.split())}" if self.variant else self.title

    def serve(self, signals: Signals) -> Served:
        logs = self.softened(signals.logits).log_softmax(dim=1)
        return Served.from_logs(logs, signals.logits.argmax(dim=1))


UNDEFENDED = NoDefense()
