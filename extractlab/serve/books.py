"""What all replicas of an endpoint share: the ledger and the metrics. It imports no PyTorch."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from extractlab.serve.ledger import Charge, Ledger

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


@dataclass(frozen=True)
class Account:
    key: str  # its hash
    budget: int


class Books:
    """Its methods must run one at a time, as an actor's do."""

    def __init__(self, models: Iterable[str], ledger: str | None) -> None:
        self._ledger = None if ledger is None else Ledger(Path(ledger))
        self._registry = registry = CollectorRegistry()
        self._rows = Counter("extractlab_rows", "Rows answered", ["model"], registry=registry)
        self._requests = Counter(
            "extractlab_requests",
            "Inference requests, by HTTP status",
            ["model", "status"],
            registry=registry,
        )
        self._seconds = Histogram(
            "extractlab_request_seconds",
            "From a request's arrival at a replica until its answer is ready",
            ["model"],
            buckets=_SECONDS,
            registry=registry,
        )
        for model in models:
            self._rows.labels(model)

    def settle(self, model: str, rows: int, seconds: float, account: Account | None) -> Charge:
        """Charge for an answer that is ready, and count it if it is paid for."""
        charge = Charge(True, 0)
        if account is not None:
            assert self._ledger is not None
            charge = self._ledger.charge(account.key, rows, account.budget)
        if charge.paid:
            self._rows.labels(model).inc(rows)
            self._seconds.labels(model).observe(seconds)
            self.count(model, 200)
        return charge

    def count(self, model: str, status: int) -> None:
        self._requests.labels(model, status).inc()

    def spent(self, key: str) -> int:
        assert self._ledger is not None
        return self._ledger.spent(key)

    def metrics(self) -> bytes:
        """In Prometheus's text format."""
        return generate_latest(self._registry)
