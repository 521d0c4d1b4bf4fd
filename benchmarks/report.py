"""Writes the tables and the plot of docs/performance.md from results/*.csv."""

import csv
import re
from pathlib import Path
from typing import NamedTuple

import targets
import tyro
from matplotlib.figure import Figure

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs/performance.md"
START = "<!-- benchmarks/report.py writes from here -->"
END = "<!-- to here. -->"


class Line(NamedTuple):
    """A line of a table, for each workload that matches. The title may use the pattern's groups."""

    title: str
    workloads: str  # a regular expression for "op workload"
    against: str = "transformers( channels-last)?$"  # one for providers; the fastest that ran counts
    ours: str = "fastdetr"


TABLES = {
    "Whole steps": [
        Line(r"DETR-R50 training, batch \1", r"training_step batch (\d+)"),
        Line("DETR-R50 training of the mask head, batch 1", "training_step masks batch 1"),
        Line(r"DETR-R50 inference, 800x1066, batch \1", r"inference 800x1066 batch (\d+)"),
        Line("Table Transformer, from a page to detections", "table_transformer .*"),
        Line(r"Patched \1, \2, batch \3", r"patched_model (.*) (\d+x\d+) batch (\d+)"),
    ],
    "Losses and ops, forward and backward": [
        Line(r"DETR's matcher and criterion, batch \1", r"criterion detr batch (2|32) trained"),
        Line("Patched RT-DETRv2 loss, batch 8", "patched_loss rt_detr batch 8"),
        Line("Patched D-FINE loss, batch 8", "patched_loss d_fine batch 8"),
        Line("Patched Mask2Former loss, batch 2", "patched_loss mask2former instances batch 2"),
        Line(r"[A loss of your own](own-loss.md), batch \1", "own_loss batch (8|32)", "torch"),
        Line("RetinaNet's assignment and loss", "retinanet_loss 200000 anchors 7 targets", "torchvision"),
        Line(r"Deformable attention, \2's \1", r"deformable_attention (\w+) (Deformable DETR) batch 2", "(?!fastdetr)"),
        Line("Attention with padding and dropout", "attention self batch 2", "torch"),
        Line("Assignment for DINO, batch 8", "linear_assignment dino batch 8 trained", "(?!fastdetr)"),
        Line("Assignment, 208 problems of 300x300", "linear_assignment uniform 208 of 300x300", "(?!fastdetr)"),
    ],
    "Inference on a CPU beside the inference engines": [
        Line(r"DETR-R50, \1", r"inference (\d+x\d+) batch 1", "onnxruntime"),
        Line(r"DETR-R50, \1", r"inference (\d+x\d+) batch 1", "openvino fp32"),
        Line(r"DETR-R50, \1, bf16", r"inference (\d+x\d+) batch 1", "openvino bf16", ours="fastdetr bf16"),
    ],
}


def table(header, rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows]) + "\n"


def read(path):
    """The rows by "op workload", and then by provider."""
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


def comparisons(lines, workloads):
    """Yields a title, our row and the fastest peer's for each line that has been measured."""
    for line in lines:
        for name, rows in workloads.items():
            match = re.fullmatch(line.workloads, name)
            peers = [row for provider, row in rows.items() if re.match(line.against, provider)]
            if match and peers and line.ours in rows:
                yield match.expand(line.title), rows[line.ours], min(peers, key=time_of)


def cells(title, ours, theirs):
    speed = time_of(theirs) / time_of(ours)
    shown_speed = f"{speed:.2f}x" if speed < 3 else f"{speed:.1f}x"
    return title, figure(time_of(ours)), theirs["provider"], figure(time_of(theirs)), shown_speed


def bars(speeds, path):
    plot = Figure((8, 1 + 0.3 * len(speeds)), layout="constrained")
    axes = plot.subplots()
    drawn = axes.barh(list(speeds), list(speeds.values()))
    axes.bar_label(drawn, [f"{speed:.2f}x" for speed in speeds.values()], padding=2)
    axes.invert_yaxis()
    axes.set(xlabel="speed against transformers", xmargin=0.15)
    axes.axvline(1, color="black", linewidth=1)
    path.parent.mkdir(exist_ok=True)
    plot.savefig(path, dpi=90)
    return f"![Whole steps against transformers](plots/{path.name})\n"


def device_report(path):
    workloads = read(path)
    every_row = [row for rows in workloads.values() for row in rows.values()]
    versions = dict.fromkeys(version.replace("=", " ") for row in every_row for version in row["versions"].split())
    versions = [version for version in versions if not version.startswith("fastdetr")]
    parts = [
        f"## {every_row[0]['device']}\n",
        f"Every row is in [{path.name}](../benchmarks/results/{path.name}). It was run with {', '.join(versions)}.\n",
    ]
    for heading, lines in TABLES.items():
        compared = list(comparisons(lines, workloads))
        if compared:
            header = [heading, "Ours, ms", "Against", "Theirs, ms", "Speed"]
            parts.append(table(header, [cells(*comparison) for comparison in compared]))
        if compared and heading == "Whole steps":
            speeds = {title: time_of(theirs) / time_of(ours) for title, ours, theirs in compared}
            parts.append(bars(speeds, PAGE.parent / "plots" / f"{path.stem}.png"))
    detectors = [rows["fastdetr"] for name, rows in workloads.items() if name.startswith("detector ")]
    if detectors:
        times = ", ".join(f"`{row['workload']}` {figure(time_of(row))} ms" for row in detectors)
        parts.append(f"From the pixels of a 640x480 image to its detections, the detectors take: {times}.\n")
    return "\n".join(parts)


def main(results: Path = HERE / "results", targets_only: bool = False) -> None:
    """With `targets_only` it prints which goals the results meet, and writes nothing."""
    files = [path for path in sorted(results.glob("*.csv")) if not path.name.startswith("simulated-gpu")]
    if targets_only:
        for path in files:
            workloads = read(path)
            goals = table(["Target", "Goal", "Measured", ""], targets.rows_for(workloads, is_gpu(workloads)))
            print(f"{path.stem}\n\n{goals}")
        return
    page = PAGE.read_text()
    tables = "\n".join(device_report(path) for path in files)
    PAGE.write_text(f"{page.partition(START)[0]}{START}\n\n{tables}\n{END}{page.partition(END)[2]}")


if __name__ == "__main__":
    tyro.cli(main, use_underscores=True)
