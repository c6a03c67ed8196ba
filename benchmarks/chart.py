"""Plot the README's chart from the speedups in docs/benchmarks.md, which keeps the two consistent."""

import re
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
# For each group: the fastest peer, and a regular expression for the labels of its table rows.
WORKLOAD_GROUPS = {
    "Coding image patches": ("SPAMS", r"(Lasso|OMP).*(256|1,024) atoms$"),
    "Coding on 16,384 atoms": ("SPAMS", r"Lasso, 16×16, 16,384"),
    "Coding other shapes, median": ("SPAMS", r"The sweep: coders"),
    "Stains": ("SPAMS", r"Stains"),
    "Spectra": ("SPAMS", r"Non-negative lasso, 200|Sum-to-one"),
    "Embeddings": ("SPAMS", r"OMP, \d+ × "),
    "One signal at a time": ("SPAMS", r"One signal, "),
    "Learning dictionaries": ("SPAMS", r"The sweep: learning|Learning 256 atoms, to"),
    "Denoising": ("bm3d, bm4d", r"Denoising (?!.*(passes=0|two threads))"),
    "Convolutional coding": ("SPORCO", r"Coding 256×256|The sweep: convolutional"),
    "Sparse classifiers": ("liblinear, skglm", r"ℓ1 "),
}

rows = re.findall(
    r"^\| (.*?) \|.*?\| ([\d.]+)× \|", (DOCS_DIRECTORY / "benchmarks.md").read_text("utf-8"), re.MULTILINE
)
figure = Figure(figsize=(8, 3.8), layout="constrained")
axes = figure.subplots()
for row_index, (_, pattern) in enumerate(WORKLOAD_GROUPS.values()):
    ratios = [float(ratio) for label, ratio in rows if re.match(pattern, label)]
    min_ratio, max_ratio = min(ratios), max(ratios)
    axes.plot(
        [min_ratio, max_ratio],
        [row_index, row_index],
        color="lightsteelblue",
        linewidth=7,
        solid_capstyle="round",
    )
    axes.plot(ratios, [row_index] * len(ratios), "o", color="navy", markersize=4)
    range_labels = dict.fromkeys(
        f"{ratio:.0f}" if ratio >= 10 else f"{ratio:.1f}" for ratio in (min_ratio, max_ratio)
    )
    axes.annotate(
        " to ".join(range_labels) + "×",
        (max_ratio, row_index),
        (8, 0),
        textcoords="offset points",
        va="center",
    )
axes.axvline(1, color="grey", linewidth=1)
axes.set_yticks(
    np.arange(len(WORKLOAD_GROUPS)),
    [f"{group_name} ({peer})" for group_name, (peer, _) in WORKLOAD_GROUPS.items()],
)
axes.set(xscale="log", xlim=(0.8, 500), xlabel="times as fast as the fastest peer; a dot for each row")
axes.set_xticks([1, 3, 10, 30, 100], ["1×", "3×", "10×", "30×", "100×"])
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(DOCS_DIRECTORY / "speed.png", dpi=100)
