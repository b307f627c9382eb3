"""Draws docs/images/speed.svg from the H100's table in docs/performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
WORKLOADS = ("single", "prefill", "chat", "batch", "agents")


def read_ratios():
    """By model and workload. A workload's later rows are of other figures."""
    table = (DOCS / "performance.md").read_text().partition("| Model |")[2].partition("\n\n")[0]
    ratios = {}
    for line in table.splitlines()[2:]:
        name, workload, _, _, ratio, _ = (cell.strip() for cell in line.split("|")[1:-1])
        if name:
            own = ratios[re.sub("`|--quantization ", "", name)] = {}
        own.setdefault(workload.split(",")[0].strip("`"), float(ratio))
    return ratios


def main():
    ratios = read_ratios()
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "speed", "font.size": 9}
    figure, panels = plt.subplots(
        1, len(ratios), figsize=(10, 2.3), sharex=True, sharey=True, layout="constrained"
    )
    for panel, (model, own) in zip(panels, ratios.items(), strict=True):
        names = [name for name in WORKLOADS if name in own]
        bars = panel.barh(names, [own[name] for name in names], color="#1f6f9f")
        panel.bar_label(bars, fmt="%.2f", padding=3)
        panel.axvline(1, color="#d9822b", linewidth=1)
        panel.set(title=model, xmargin=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Times as fast as SGLang (the line) on one H100", fontsize=9)
    figure.savefig(DOCS / "images" / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
