"""The scripts in benchmarks/ still fit the package."""

import subprocess
import sys
from pathlib import Path

RUN = Path(__file__).parents[1] / "benchmarks/run.py"


def test_the_small_loss_workloads_pass_their_checks_and_are_recorded(tmp_path):
    only = "^(own_loss|patched_loss (detr|d_fine)) batch 2$"
    subprocess.run([sys.executable, RUN, "--only", only, "--seconds", "0", "--results", tmp_path], check=True)
    (results,) = tmp_path.iterdir()
    assert results.read_text().count(",fastdetr,") == 3
