"""Formats rows as a Markdown table for the manual, or as text for a terminal."""

import operator

from harness.model import Row, Target


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{float(f'{value:.3g}'):g}"


def figure(row: Row, subject: str) -> str:
    """The median, and the quartiles where they differ from each other."""
    low, high = map(number, row.quartiles(subject))
    spread = f" ({low} to {high})" if low != high else ""
    return f"{number(row.median(subject))} {row.unit}".rstrip() + spread


def peer_figure(row: Row, peer: str) -> str:
    ratio = row.ratio(peer)
    return f"{peer}: {figure(row, peer)}" + (f", **{ratio:.2f}x**" if ratio is not None else "")


def verdict(row: Row, target: Target) -> str:
    scale = row.median(target.peer) if target.peer else 1
    unit = f"x {target.peer}" if target.peer else f" {row.unit}".rstrip()
    bounds = {"must": target.must, "goal": target.goal}
    meets = operator.ge if target.at_least else operator.le
    return ", ".join(
        f"{kind} {bound:g}{unit}: {'met' if meets(row.median(row.ours), bound * scale) else 'missed'}"
        for kind, bound in bounds.items()
        if bound is not None
    )


def peer_figures(row: Row) -> list[str]:
    return [peer_figure(row, peer) for peer in row.samples if peer != row.ours]


def markdown(rows: list[Row]) -> str:
    """The table for the manual, which gives figures and leaves out our own targets."""
    lines = ["| Measure | agentvm | Others, and our ratio to each |", "|---|---|---|"]
    lines += [f"| {row.title} | {figure(row, row.ours)} | {'<br>'.join(peer_figures(row))} |" for row in rows]
    return "\n".join(lines)


def text(row: Row) -> str:
    """One row as `make bench` prints it, with whether each target is met."""
    lines = [f"[{row.backend}] {row.title}", f"{row.ours}: {figure(row, row.ours)}", *peer_figures(row)]
    lines += [verdict(row, target) for target in row.targets]
    return "\n    ".join(lines).replace("**", "")
