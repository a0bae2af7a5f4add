"""fnllm's speed over each baseline's: a bar for each figure in those tables' `speed` columns."""

from pathlib import Path

from matplotlib.figure import Figure

from experiments.benchmark.tables import Table

TITLES = {
    "latency on gpu": "One request's decode step, over PyTorch with FlashInfer and a CUDA graph",
    "decode on gpu": "A batch's decode step, over PyTorch with FlashInfer and a CUDA graph",
    "prefill on gpu": "Prefill, over that stack with its fastest attention",
    "attention on gpu": "Attention alone, over the faster of FlashInfer and cuDNN",
    "nano_vllm on gpu": "nano-vllm's workload, over transformers (extrapolated)",
    "prefixes on gpu": "Shared prefixes, over PyTorch with FlashInfer on shared pages",
    "cpu on cpu": "SmolLM2-135M on a CPU, over llama.cpp",
    "cpu_models on cpu": "Larger shapes on a CPU, over llama.cpp",
}
LONGEST = 2.5  # A bar is cut off here, or it would dwarf the differences that are near 1.
AHEAD, BEHIND = "#2b6cb0", "#a0aec0"


def speeds(table: Table) -> dict[str, float]:
    rows = (dict(zip(table.header, row, strict=False)) for row in table.rows)
    return {row[table.header[0]]: row["speed"] for row in rows if row.get("speed")}


def draw(tables: dict[str, Table], path: Path) -> None:
    groups = {title: speeds(tables[name]) for name, title in TITLES.items() if name in tables}
    if not groups:
        return
    heights = [len(bars) for bars in groups.values()]
    size = 10, 0.5 + 0.25 * sum(heights) + 0.35 * len(groups)
    figure = Figure(size, layout="constrained")
    panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, bars) in zip(panels, groups.items(), strict=True):
        colours = [AHEAD if round(x, 2) >= 1 else BEHIND for x in bars.values()]
        drawn = axes.barh(list(bars), [min(x, LONGEST) for x in bars.values()], 0.7, color=colours)
        labels = [f"{'→ ' * (x > LONGEST)}{x:.2f}" for x in bars.values()]
        axes.bar_label(drawn, labels, padding=4, fontsize=9, bbox={"color": "white", "pad": 0})
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xlim=(0, 1.15 * LONGEST), ylim=(len(bars) - 0.5, -0.5), frame_on=False)
        axes.set_title(title, loc="left", fontsize=9, fontweight="bold")
        axes.tick_params(length=0, labelsize=9)
    panels[-1].set_xlabel("fnllm's speed over the baseline's")
    figure.savefig(path, dpi=120, metadata={"Software": None})
