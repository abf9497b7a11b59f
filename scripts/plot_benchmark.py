"""Draws the JSON of `jaxgemm bench`: each case's speed over a peer's, by set. Needs matplotlib."""

import argparse
import json
import statistics
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib import ticker


def plot(reports: list[Path], image: Path, title: str | None) -> None:
    documents = [json.loads(report.read_bytes()) for report in reports]
    sets: dict[str, list[float]] = {}
    for result in (result for document in documents for result in document["results"]):
        for peer, ratio in result["ratios"].items():
            if peer != "copy":
                sets.setdefault(f"{result['group']} vs {peer}", []).append(ratio)

    figure, ax = plt.subplots(figsize=(8, 1.3 + 0.3 * len(sets)), layout="constrained")
    ax.axvline(1, color="0.3", linewidth=1)
    for row, ratios in enumerate(sets.values()):
        mean = statistics.geometric_mean(ratios)
        colors = ["tab:blue" if ratio >= 1 else "tab:orange" for ratio in ratios]
        ax.scatter(ratios, [row] * len(ratios), s=28, c=colors, alpha=0.6, linewidths=0)
        ax.plot(mean, row, "k|", markersize=13, markeredgewidth=2)
        ax.text(1.01, row, f"{mean:.2f}x", transform=ax.get_yaxis_transform(), va="center")
    ax.set_xscale("log")
    ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_locator(ticker.NullLocator())
    ax.set_yticks(range(len(sets)), list(sets))
    ax.set_ylim(len(sets) - 0.5, -0.5)
    ax.set_xlabel("the peer's time over jaxgemm's (dots: cases; bar: geometric mean)")
    ax.set_title(title or documents[0]["results"][0]["device"], loc="left")
    ax.grid(color="0.92")
    ax.set_axisbelow(True)
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(image, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", nargs="+", type=Path, help="files from `jaxgemm bench --json`")
    parser.add_argument("image", type=Path, help="the file to write, such as plot.png")
    parser.add_argument("--title", help="default: the device")
    args = parser.parse_args()
    plot(args.reports, args.image, args.title)
