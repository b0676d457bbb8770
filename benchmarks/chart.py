"""Draws the encoder cases of a results file: `python -m benchmarks.chart RESULTS.jsonl OUT.svg` (or .png)."""

import json
import sys
from pathlib import Path

import matplotlib

matplotlib.use("agg")
import matplotlib.pyplot as plt

from benchmarks.compare import read_cases

MODELS = {"bert-base": "BERT base", "minilm": "MiniLM L6"}
WORKLOADS = {
    "queries": "512 short texts",
    "passages": "192 passages",
    "mixed": "56 mixed lengths",
    "full": "32 × 512 tokens",
}
SIDES = {
    "jax_ops": ("jax_ops", "#2563eb"),
    "packed-flash-compiled-graph": ("PyTorch: packed, FlashAttention-2, compiled, CUDA graph", "#f59e0b"),
    "jax-padded-cudnn": ("JAX: padded, cuDNN attention", "#9ca3af"),
    "transformers-padded": ("transformers: padded", "#d1d5db"),
}
FLOOR = "gemms-only"


def draw(results: str, output: str) -> None:
    cases, lengths = read_cases(results), json.loads((Path(__file__).parent / "workloads.json").read_text())
    speeds = {  # millions of real tokens a second
        (model, workload, who): sum(lengths[workload]["lengths"]) / us
        for model in MODELS
        for workload in WORKLOADS
        for who, us in cases.get(f"encoder/{model}/{workload}", {}).items()
    }
    sides = [side for side in SIDES if any(who == side for _, _, who in speeds)]
    if not sides:
        sys.exit(f"{results} has no encoder cases")

    plt.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "jax_ops"})
    figure, panels = plt.subplots(1, len(MODELS), figsize=(9, 2 + 0.55 * len(sides)), sharey=True, layout="constrained")
    height, legend = 0.8 / len(sides), {}
    for panel, (model, title) in zip(panels, MODELS.items(), strict=True):
        for row, workload in enumerate(WORKLOADS):
            for place, who in enumerate(sides):
                if speed := speeds.get((model, workload, who)):
                    label, colour = SIDES[who]
                    legend[label] = panel.barh(row - 0.4 + place * height, speed, height, align="edge", color=colour)
                    panel.bar_label(legend[label], fmt="%.2f" if model == "bert-base" else "%.1f", padding=2, size=8)
            if floor := speeds.get((model, workload, FLOOR)):
                legend["cuBLAS: the matrix products alone"] = panel.vlines(floor, row - 0.4, row + 0.4, "black", ":")
        panel.set(title=title, xlabel="million tokens a second; more is better", ylim=(len(WORKLOADS) - 0.5, -0.5))
        panel.set_yticks(range(len(WORKLOADS)), list(WORKLOADS.values()))
        panel.margins(x=0.1)
        panel.spines[["top", "right"]].set_visible(False)
    gpu = next((row["gpu"] for row in map(json.loads, Path(results).read_text().splitlines()) if "gpu" in row), "a GPU")
    figure.suptitle(f"All encoder layers in bfloat16 on {gpu}")
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(output, dpi=150, metadata={"Date": None})


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    draw(*sys.argv[1:])
