"""Everything that needs a GPU, offline and from a plain checkout: `python benchmarks/gpu_check.py [STAGE ...]`.

The most telling stages come first, and are over within five minutes; all are over within 25. A failure does not stop
the rest, and logs and results are written as they come. Without a real GPU it rehearses on small cases.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from hardware import has_real_gpu

ROOT = Path(__file__).resolve().parents[1]
NAMED_STAGE_SECONDS = 540
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
LOAD_THE_SOLVER = """
import torch
from fastdetr.runtime.installation import why_no_solver
raise SystemExit(why_no_solver(torch.device("cuda" if torch.cuda.is_available() else "cpu")))
"""
OUR_KERNELS = "attention|add_layer_norm|bias_relu|focal_loss|linear_assignment|mask_|match_|set_loss|sum_parts"


@dataclass
class Stage:
    """Commands that must all succeed. In a whole run they get `seconds`, and whatever earlier stages left."""

    seconds: int
    commands: list[list[str]]
    environment: dict[str, str] = field(default_factory=dict)


def stages(out, gpu):
    """Every stage by name, in order."""

    def script(*arguments):
        return [sys.executable, *arguments]

    def tests(*paths, rehearsed):
        return [*PYTEST, *paths, *(["-n", "8"] if gpu else ["-k", rehearsed])]

    def sanitizer(tool):
        command = [*PYTEST, "tests/ops", "-m", "sanitize", "-k"]
        if not gpu:
            return [*command, "test_focal_loss"]
        options = ["--tool", tool, "--error-exitcode", "1", "--kernel-name", f"regex={OUR_KERNELS}"]
        return ["compute-sanitizer", *options, *command, "not reference and not auto"]

    def bench(only, providers="^(?!.*compiled)"):
        command = script("benchmarks/run.py", "--results", out, "--only", only)
        if not gpu:
            return [*command, "--providers", "scipy", "--quick", "--seconds", "0"]
        return [*command, "--providers", providers]

    def unrehearsed(command):
        """For workloads that have no small case."""
        return [command] if gpu else []

    build = [script("setup.py", "build_ext", "--inplace"), script("-c", LOAD_THE_SOLVER)]
    steps = tests(
        "tests/gpu/test_training.py", "tests/gpu/test_prediction.py", rehearsed="accumulation or replays_give"
    )
    headline = bench("^(training_step batch 2$|inference 800x1066 batch 1$|criterion detr batch 8 )", "transformers$")
    ops = tests("tests/ops", "tests/losses", "tests/gpu_code/test_registration.py", rehearsed="epilogues")
    models = tests("tests/gpu", "tests/models", "tests/inference", "tests/integrations", rehearsed="test_graphs")
    large_solver = "^linear_assignment (dino|rfdetr|dense|letr|uniform 2 |distances|products)"
    rehearse_tuning = [] if gpu else ["--rehearse", "--only", "match_cost"]
    interpreted = {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    return {
        "build": Stage(60, build, {"FASTDETR_REQUIRE_EXTENSION": "1", "CUDAARCHS": "native" if gpu else "90"}),
        "doctor": Stage(90, [script("-m", "fastdetr", "doctor")]),
        "steps": Stage(70, [steps]),
        "headline": Stage(80, [headline if gpu else bench("^criterion")]),
        "test-ops": Stage(140, [ops]),
        "test-models": Stage(140, [models]),
        "bench-loss": Stage(70, [bench("^(criterion|patched_loss|retinanet_loss|match_cost|own_loss)")]),
        "bench-solver": Stage(50, [bench("^linear_assignment (detr|deformable|uniform 208)")]),
        "bench-layers": Stage(70, [bench("^(attention|add_layer_norm|bias_relu|deformable)")]),
        "bench-training": Stage(130, [bench("^(training_step|patched_model)")]),
        "bench-fine-tuning": Stage(60, unrehearsed(bench("^fine_tuning"))),
        "bench-inference": Stage(60, [bench("^inference (800|400)")]),
        # Without the cache, an overrun cannot land in a block that the allocator owns.
        "memcheck": Stage(80, [sanitizer("memcheck")], {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}),
        "racecheck": Stage(80, [sanitizer("racecheck")]),
        "tune": Stage(100, [script("benchmarks/tune.py", *rehearse_tuning)], interpreted),
        "bench-large-solver": Stage(40, unrehearsed(bench(large_solver, "^(?!.*padded)"))),
        "bench-detectors": Stage(40, unrehearsed(bench("^(detector|inference COCO)"))),
        "bench-compiled": Stage(
            125, unrehearsed(bench("^(match_cost|inference 800|training_step batch (2|16)$)", "compiled"))
        ),
        "targets": Stage(15, [script("benchmarks/report.py", "--results", out, "--targets_only")]),
    }


def run_stage(stage, deadline, log):
    """Returns "ok", "skipped", "timed out" or a failure. `deadline` is on the monotonic clock."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"} | stage.environment
    with log.open("w") as output:
        for command in stage.commands:
            if not shutil.which(command[0]):
                return f"failed: no {command[0]}"
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
            )
            try:
                if process.wait(deadline - time.monotonic()) != 0:
                    return "failed"
            except subprocess.TimeoutExpired:
                return "timed out"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
    return "ok" if stage.commands else "skipped"


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help="by default, all; a named stage may take nine minutes")
    parser.add_argument("--output_dir", type=Path, default=ROOT / "gpu_report")
    options = parser.parse_args(arguments)
    out = options.output_dir.resolve()
    gpu = has_real_gpu()
    known = stages(str(out), gpu)
    if unknown := set(options.stages) - known.keys():
        parser.error(f"no stage {', '.join(unknown)}; the stages are {', '.join(known)}")
    out.mkdir(parents=True, exist_ok=True)
    card = torch.cuda.get_device_name() if gpu else None
    print(card or "There is no real GPU, so this is a rehearsal, and its times are not a GPU's.", flush=True)

    summary_file = out / "stages.json"
    summary = json.loads(summary_file.read_text()) if summary_file.exists() else {}
    deadline, failed = time.monotonic(), False
    for name in options.stages or known:
        started, log = time.monotonic(), out / f"{name}.log"
        deadline = started + NAMED_STAGE_SECONDS if options.stages or not gpu else deadline + known[name].seconds
        outcome = run_stage(known[name], deadline, log)
        summary[name] = {"outcome": outcome, "seconds": round(time.monotonic() - started), "gpu": card}
        summary_file.write_text(json.dumps(summary, indent=1))
        print(f"{name:<20}{outcome:<12} {summary[name]['seconds']} s", flush=True)
        if outcome not in ("ok", "skipped"):
            failed = True
            print(log.read_text()[-3000:], flush=True)
        elif name in ("headline", "targets"):
            print(log.read_text(), flush=True)
        if name == "tune" and gpu:
            shutil.copy(ROOT / "kernels/tilings.json", out)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
