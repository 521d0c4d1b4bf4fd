"""Writes the tables and plots of docs/performance.md from results/*.csv."""

import csv
import re
from pathlib import Path

import targets
import tyro
from matplotlib.figure import Figure

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs/performance.md"
MARKER = "<!-- benchmarks/report.py writes everything below. -->"
OUR_VARIANTS = ("fastdetr", "reference backend", "all queries")
SECTIONS = {
    "inference": "Inference",
    "training_step": "Training step",
    "criterion": "Matcher and criterion, forward and backward",
    "linear_assignment": "Solver",
    "match_cost": "Matching cost",
    "attention": "Attention, forward and backward",
    "add_layer_norm": "Dropout + add + LayerNorm, forward and backward",
    "bias_relu": "ReLU + dropout, forward and backward",
    "patched_loss": "transformers' loss step, patched",
    "retinanet_loss": "RetinaNet's assignment and loss",
    "detector": "Detectors, from pixels to detections",
    "loader": "Data loading, per image",
    "interface": "Commands and calls, start-up included",
}


def table(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows]) + "\n"


def read(path):
    workloads = {}
    for row in csv.DictReader(path.read_text().splitlines()):
        workloads.setdefault(f"{row['op']} {row['workload']}", {})[row["provider"]] = row
    return workloads


def is_gpu(workloads):
    return not any(row["device"].endswith("threads") for rows in workloads.values() for row in rows.values())


def time_of(row):
    return float(row["median_ms"])


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def fastest_other(rows):
    others = [row for provider, row in rows.items() if not provider.startswith(OUR_VARIANTS)]
    return min(others, key=time_of, default=None)


def section(op, chosen):
    """One column per provider; a package's many solver variants show as their fastest."""

    def column(provider):
        return provider.split()[0] if provider.startswith("lapx") else provider

    columns = list(dict.fromkeys(column(provider) for rows in chosen for provider in rows))
    heavy = op in ("inference", "training_step", "retinanet_loss")
    lines = []
    for rows in chosen:
        cells = []
        for name in columns:
            row = min((row for provider, row in rows.items() if column(provider) == name), key=time_of, default=None)
            cells.append(
                ""
                if row is None
                else figure(time_of(row))
                + (f" ({float(row['peak_mb']):,.0f} MB, {float(row['warm_up_s']):.1f} s)" if heavy else "")
            )
        other, ours = fastest_other(rows), rows["fastdetr"]
        lines.append([ours["workload"], *cells, f"{time_of(other) / time_of(ours):.2f}x" if other else ""])
    header = ["Workload", *columns, "Against the fastest other"]
    width = len(header) - (not any(line[-1] for line in lines))
    units = "Milliseconds (peak memory, warm-up time)." if heavy else "Milliseconds."
    return f"### {SECTIONS[op]}\n\n{units}\n\n{table(header[:width], [line[:width] for line in lines])}"


def bars(values, label, path):
    plot = Figure((7, 1 + 0.3 * len(values)), layout="constrained")
    axes = plot.subplots()
    axes.bar_label(
        axes.barh(list(values), list(values.values()), log=True),
        [figure(value) for value in values.values()],
        padding=2,
    )
    axes.invert_yaxis()
    axes.set(xlabel=label, xmargin=0.12)
    path.parent.mkdir(exist_ok=True)
    plot.savefig(path, dpi=90)
    return f"![{label}](plots/{path.name})\n"


def targets_table(workloads, gpu):
    return table(["Target", "Goal", "Measured", ""], targets.rows_for(workloads, gpu))


def device_report(path):
    workloads = {name: rows for name, rows in read(path).items() if "fastdetr" in rows}
    every_row = [row for rows in workloads.values() for row in rows.values()]
    versions = dict.fromkeys(version.replace("=", " ") for row in every_row for version in row["versions"].split())
    parts = [
        f"## {every_row[0]['device']}\n",
        f"From [{path.name}](../benchmarks/results/{path.name}), with {', '.join(versions)}.\n",
    ]
    parts.append(targets_table(workloads, is_gpu(workloads)))
    headline = r"inference 800|training_step (batch|masks)|(criterion|linear_assignment) detr .*trained"
    headline += "|linear_assignment uniform|retinanet_loss 200000"
    gains = {
        name: time_of(other) / time_of(rows["fastdetr"])
        for name, rows in workloads.items()
        if re.match(headline, name) and (other := fastest_other(rows))
    }
    parts.append(bars(gains, "speed against the fastest other provider", PAGE.parent / "plots" / f"{path.stem}.png"))
    for op in SECTIONS:
        if chosen := [rows for rows in workloads.values() if rows["fastdetr"]["op"] == op]:
            parts.append(section(op, chosen))
        if chosen and op == "detector":
            times = {rows["fastdetr"]["workload"]: time_of(rows["fastdetr"]) for rows in chosen}
            parts.append(bars(times, "milliseconds per image", PAGE.parent / "plots" / f"{path.stem}-detectors.png"))
    return "\n".join(parts)


def main(results: Path = HERE / "results", targets_only: bool = False) -> None:
    files = [path for path in sorted(results.glob("*.csv")) if not path.name.startswith("simulated-gpu")]
    if targets_only:
        print("\n".join(f"{path.stem}\n\n{targets_table(read(path), is_gpu(read(path)))}" for path in files))
        return
    parts = [device_report(path) for path in files]
    if not any(is_gpu(read(path)) for path in files):
        parts.append(f"## H100\n\n{targets_table({}, gpu=True)}")
    PAGE.write_text(PAGE.read_text().partition(MARKER)[0] + MARKER + "\n\n" + "\n".join(parts))


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
