"""Draws the JSON of resnet50.py: python benchmarks/chart.py RESULTS.json CHART.svg"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {
    "Ours, symmetric": "#1b6ca8",
    "fp16 cuDNN, fused": "#e08a1e",
    "Ours, cuDNN wherever it has an engine": "#8fb8d8",
    "Stock TVM": "#8a8a8a",
}


def main(source: str, destination: str) -> None:
    batches = json.loads(Path(source).read_text())["batches"]
    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8.5, 3.6), layout="constrained")
    width = 0.88 / len(COLOURS)
    for index, (row, colour) in enumerate(COLOURS.items()):
        rates = [int(batch) / result["milliseconds"][row] for batch, result in batches.items()]
        places = [group + (index - 1.5) * width for group in range(len(batches))]
        axes.bar_label(axes.bar(places, rates, width, color=colour, label=row), fmt="%.1f")
    axes.set_xticks(range(len(batches)), [f"Batch {batch}" for batch in batches])
    axes.set_ylabel("Thousands of images a second")
    profile = next(iter(next(iter(batches.values()))["profiles"].values()))
    axes.set_title(f"ResNet50 on {profile['environment'].partition(' x')[0]}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(destination, metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
