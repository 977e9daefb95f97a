"""The race's results as a Markdown table and as a chart."""

from pathlib import Path

from peers import PEERS

Row = dict[str, dict[str, float]]  # one workload's figures, by side


def fastest(row: Row) -> str:
    """The fastest side but ours."""
    return min(("glmnet", *(peer for peer in PEERS if peer in row)), key=lambda side: row[side]["seconds"])


def table(rows: dict[str, Row]) -> str:
    sides = ["jaxshrink", "glmnet", *PEERS]
    heads = ["workload", "shape", "jaxshrink, s", "first call, s", "glmnet, s", "ratio", "fastest peer, s", "products"]
    heads += ["violation: jaxshrink", *sides[1:]]
    lines = [heads, ["---"] * 2 + ["--:"] * (len(heads) - 2)]
    for name, row in rows.items():
        ours, glmnet, peer = row["jaxshrink"], row["glmnet"]["seconds"], fastest(row)
        lines.append(
            [
                f"`{name}`",
                f"{ours['rows']:,} x {ours['columns']:,}",
                *(f"{seconds:.3g}" for seconds in (ours["seconds"], ours["first"], glmnet)),
                f"{glmnet / ours['seconds']:.1f}",
                f"{peer} {row[peer]['seconds']:.3g}",
                f"{ours['flops'] / ours['rate'] / ours['seconds']:.0%}",
                *(_accuracy(row.get(side)) for side in sides),
            ]
        )
    rates = " or ".join(sorted({f"{row['jaxshrink']['rate'] / 1e9:.0f}" for row in rows.values()}))
    notes = (
        f'"products" is the share of our time that the unavoidable matrix products would take at {rates} GFLOP/s.\n'
        '"slow" is a peer that was stopped before it finished one path; "-" is one that lacks the model or was not run.'
    )
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines) + f"\n\n{notes}"


def _accuracy(result: dict[str, float] | None) -> str:
    return "-" if result is None else f"{result['violation']:.0e}" if "violation" in result else "slow"


def draw(rows: dict[str, Row], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.4 + 0.32 * len(rows)), layout="constrained")
    axes, places = figure.subplots(), range(len(rows))

    def ratios(side: str, field: str = "seconds") -> list[float]:
        return [row["glmnet"]["seconds"] / row[side][field] for row in rows.values()]

    warm, first = ratios("jaxshrink"), ratios("jaxshrink", "first")
    axes.axvline(1, color="black", linewidth=1)
    axes.hlines(places, first, warm, color="C0", alpha=0.3, linewidth=2)
    axes.plot(warm, places, "o", color="C0", markersize=8, label="jaxshrink")
    axes.plot(first, places, "o", color="C0", markerfacecolor="white", label="its first call")
    figures = axes.secondary_yaxis("right")
    figures.set_yticks(places, [f"{ratio:.1f}" for ratio in warm], color="C0")
    figures.tick_params(length=0)
    figures.spines["right"].set_visible(False)
    for peer, marker, color in zip(PEERS, "Ds^", ("C1", "C2", "C3"), strict=True):
        if won := {place: row for place, row in enumerate(rows.values()) if fastest(row) == peer}:
            theirs = [row["glmnet"]["seconds"] / row[peer]["seconds"] for row in won.values()]
            axes.plot(theirs, list(won), marker, color=color, markersize=5, label=peer)
    axes.set(
        xscale="log",
        xlabel="times as fast as glmnet (the fastest other peer is shown where it beats glmnet)",
        ylim=(len(rows) - 0.5, -0.5),
    )
    axes.set_yticks(places, list(rows))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    figure.savefig(file, dpi=120)
