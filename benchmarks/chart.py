"""Draws the large encoder cases of a run: `python -m benchmarks.chart RESULTS.jsonl OUT.svg` (or .png)."""

import json
import sys
from pathlib import Path
from typing import NamedTuple

import matplotlib

matplotlib.use("agg")
import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from benchmarks.cases.models.encoder_shapes import Case
from benchmarks.compare import Cases, best_peer, needed, read_cases

MODELS = {"bert-base": "BERT base", "bert-large": "BERT large", "minilm": "MiniLM L6"}
WORKLOADS = {"short": "600\nshort texts", "long": "110\nlong texts"}


class Precision(NamedTuple):
    name: str
    our_colour: str
    peer_colour: str


PRECISIONS = (Precision("bfloat16", "#60a5fa", "#d1d5db"), Precision("float8", "#1d4ed8", "#6b7280"))
BAR = 0.19  # of the room that a workload has


def draw_pair(panel: Axes, middle: float, case: Case, cases: Cases, precision: Precision) -> None:
    """Our bar above the peer's, in millions of tokens a second."""
    times = cases.get(case.name, {})
    if missing := needed(case.name) - times.keys():
        sys.exit(f"there is no time for {case.name}/{min(missing)}; the chart needs the groups float8 and large")
    ours, peer = (sum(case.workload.lengths) / us for us in (times["jax_ops"], best_peer(times)))
    bar = panel.barh(middle - BAR / 2, ours, BAR, color=precision.our_colour, label=f"jax_ops, {precision.name}")
    panel.bar_label(bar, [f"{ours:#.3g} ({ours / peer:.2f}×)"], padding=2, size=8, weight="bold")
    bar = panel.barh(middle + BAR / 2, peer, BAR, color=precision.peer_colour, label=f"PyTorch, {precision.name}")
    panel.bar_label(bar, [f"{peer:#.3g}"], padding=2, size=8)


def draw(results: str, output: str) -> None:
    cases = read_cases(results)
    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "jax_ops"})
    figure, panels = plt.subplots(1, len(MODELS), figsize=(9, 3.8), sharey=True, layout="constrained")
    for panel, (model, title) in zip(panels, MODELS.items(), strict=True):
        for row, texts in enumerate(WORKLOADS):
            for precision, side in zip(PRECISIONS, (-1, 1), strict=True):
                case = Case(model, texts, float8=precision.name == "float8")
                draw_pair(panel, row + side * 1.1 * BAR, case, cases, precision)
        panel.set(title=title, xlabel="million tokens a second", ylim=(len(WORKLOADS) - 0.5, -0.5))
        panel.set_yticks(range(len(WORKLOADS)), list(WORKLOADS.values()))
        panel.margins(x=0.45)
        panel.spines[["top", "right"]].set_visible(False)
    gpu = next((row["gpu"] for row in map(json.loads, Path(results).read_text().splitlines()) if "gpu" in row), "a GPU")
    figure.suptitle(f"All encoder layers on {gpu}; more is better")
    handles, labels = panels[0].get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    about = "PyTorch is packed, with FlashAttention-2, torch.compile and a CUDA graph"
    figure.legend(legend.values(), legend.keys(), title=about, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(output, dpi=150, metadata={"Date": None})


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    draw(*sys.argv[1:])
