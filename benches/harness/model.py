"""Benchmarks, the rows that they yield, and the file that holds a run's rows."""

import importlib
import json
import statistics
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

FORMAT_VERSION = 1
# `intel` and `arm64` are the kvm backend in the labs of those names.
Backend = Literal["emulator", "kvm", "intel", "arm64"]


@dataclass
class Target:
    """Upper bounds on our median: as a multiple of that of `peer` if there is one, else in the row's unit."""

    must: float | None = None
    goal: float | None = None
    peer: str | None = None
    # Makes them lower bounds, for a rate.
    at_least: bool = False


@dataclass
class Row:
    """One line of the table. `samples` maps each subject to its values, and ours come first."""

    title: str
    unit: str
    samples: dict[str, list[float]]
    targets: list[Target] = field(default_factory=list)
    plot: bool = False
    # The harness fills these in.
    benchmark: str = ""
    backend: str = ""

    @property
    def ours(self) -> str:
        return next(iter(self.samples))

    def median(self, subject: str) -> float:
        return statistics.median(self.samples[subject])

    def quartiles(self, subject: str) -> tuple[float, float]:
        values = self.samples[subject]
        if len(values) == 1:
            return values[0], values[0]
        low, _, high = statistics.quantiles(values, method="inclusive")
        return low, high

    def ratio(self, peer: str) -> float | None:
        return self.median(self.ours) / self.median(peer) if self.median(peer) > 0 else None

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {
            "medians": {subject: self.median(subject) for subject in self.samples},
            "ratios": {peer: self.ratio(peer) for peer in self.samples if peer != self.ours},
        }

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Row":
        plain = {key: value for key, value in data.items() if key not in ("medians", "ratios", "targets")}
        return Row(**plain, targets=[Target(**target) for target in data["targets"]])


@dataclass
class Results:
    """`hosts` describes the host of each backend."""

    hosts: dict[str, str] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)

    def save(self, path: Path) -> None:
        rows = ",\n".join(json.dumps(row.to_json()) for row in self.rows)
        path.write_text(
            f'{{"version": {FORMAT_VERSION}, "hosts": {json.dumps(self.hosts)}, "rows": [\n{rows}\n]}}\n'
        )

    @staticmethod
    def load(path: Path) -> "Results":
        data = json.loads(path.read_text())
        if data.get("version") != FORMAT_VERSION:
            raise SystemExit(f"{path} is not of version {FORMAT_VERSION}; run make bench again")
        return Results(data["hosts"], [Row.from_json(row) for row in data["rows"]])


Measure = Callable[[Backend], Iterable[Row]]


@dataclass
class Benchmark:
    measure: Measure
    backends: tuple[Backend, ...]
    engine: str
    prepare: Callable[[], object] | None


_registry: dict[str, Benchmark] = {}


def benchmark(
    *backends: Backend, engine: str = "none", prepare: Callable[[], object] | None = None
) -> Callable[[Measure], Measure]:
    """Registers a function, which runs once for each backend under `conformance/with-engine ENGINE`.

    `prepare` runs first, outside the lab, where there is a compiler.
    """

    def register(measure: Measure) -> Measure:
        _registry[measure.__name__.replace("_", "-")] = Benchmark(measure, backends, engine, prepare)
        return measure

    return register


def all_benchmarks() -> dict[str, Benchmark]:
    for path in sorted(Path(__file__).parent.parent.glob("rows/*.py")):
        importlib.import_module(f"rows.{path.stem}")
    return _registry
