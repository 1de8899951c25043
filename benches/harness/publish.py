"""Writes the tables and the plot of docs/performance.md."""

import re
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from harness import table
from harness.model import Results, Row, all_benchmarks

CHECKOUT = Path(__file__).resolve().parents[2]
PUBLISHED = CHECKOUT / "benches/results.json"
PAGE = CHECKOUT / "docs/performance.md"
PLOT = CHECKOUT / "docs/performance.svg"
LABS = {"intel": "Intel", "arm64": "arm64"}


def merge(old: Results, new: Results) -> Results:
    """A benchmark that ran again replaces all of its rows."""
    order = list(all_benchmarks())
    fresh = {(row.backend, row.benchmark) for row in new.rows}
    kept = [row for row in old.rows if (row.backend, row.benchmark) not in fresh and row.benchmark in order]
    return Results(old.hosts | new.hosts, sorted(kept + new.rows, key=lambda row: order.index(row.benchmark)))


def tables(results: Results) -> str:
    sections = []
    for backend in sorted(results.hosts, reverse=True):
        rows = [row for row in results.rows if row.backend == backend]
        title = (
            f"The `kvm` backend in the {LABS[backend]} lab" if backend in LABS else f"The `{backend}` backend"
        )
        sections.append(f"## {title}\n\nHost: {results.hosts[backend]}.\n\n{table.markdown(rows)}\n")
    return "\n".join(sections)


def draw(rows: list[Row]) -> None:
    # With text as text and fixed ids, the same figures give the same file.
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "agentvm", "font.size": 9})
    heights = [len(row.samples) + 1 for row in rows]
    figure = Figure(figsize=(7.5, 0.33 * sum(heights) + 0.2 * len(rows)), layout="constrained")
    panels = figure.subplots(len(rows), squeeze=False, height_ratios=heights)[:, 0]
    for row, panel in zip(rows, panels, strict=True):
        for subject in row.samples:
            median, (low, high) = row.median(subject), row.quartiles(subject)
            colour = "#d9601a" if subject == row.ours else "#9aa5b1"
            panel.barh(subject, median, xerr=[[median - low], [high - median]], color=colour)
            panel.text(high, subject, f"  {table.number(median)} {row.unit}", va="center")
        panel.set_title(f"{row.backend}: {row.title.replace('`', '')}", loc="left")
        panel.invert_yaxis()
        panel.margins(x=0.15)
        panel.set_xticks([])
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(PLOT, metadata={"Date": None})


def main() -> None:
    old = Results.load(PUBLISHED) if PUBLISHED.exists() else Results()
    results = merge(old, Results.load(Path(sys.argv[1])))
    results.save(PUBLISHED)
    generated = re.compile(r"(?<=<!-- begin generated -->\n).*(?=<!-- end generated -->)", re.DOTALL)
    PAGE.write_text(generated.sub(lambda _: tables(results), PAGE.read_text("utf-8")), "utf-8")
    if plotted := [row for row in results.rows if row.plot]:
        draw(sorted(plotted, key=lambda row: row.backend, reverse=True))


if __name__ == "__main__":
    main()
