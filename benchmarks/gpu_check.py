"""Everything that needs a GPU, offline and from a plain checkout: `python benchmarks/gpu_check.py [STAGE ...]`.

Each stage is stopped before eight minutes, a failure does not stop the rest, and logs and results
are written as they come. Without a GPU it rehearses the same stages on small cases.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
STAGE_SECONDS = 460


def stages(out, gpu):
    python, pytest = [sys.executable], [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    parallel = ["-n", "8"] if gpu else ["-k", "opcheck or test_doctor or epilogues"]

    def sanitizer(tool):
        checker = [
            "compute-sanitizer",
            "--tool",
            tool,
            "--error-exitcode",
            "1",
            "--kernel-name",
            "regex=attention_|_kernel$|set_loss_|add_layer_norm_|linear_assignment",
        ]
        selection = "not reference and not auto" + ("" if gpu else " and test_focal_loss")
        return [*(checker if gpu else []), *pytest, "tests/ops", "-m", "sanitize", "-k", selection]

    def bench(only, providers=""):
        small = [] if gpu else ["--quick", "--seconds", "0"]
        return [
            *python,
            "benchmarks/run.py",
            "--only",
            only,
            "--providers",
            providers if gpu else "scipy",
            "--results",
            out,
            *small,
        ]

    commands = {
        "build": [*python, "setup.py", "build_ext", "--inplace"],
        "doctor": [*python, "-m", "fastdetr", "doctor"],
        "test-ops": [*pytest, *parallel, "tests/ops", "tests/nn", "tests/gpu_code/test_registration.py"],
        "test-models": [
            *pytest,
            *parallel,
            "tests/models",
            "tests/inference",
            "tests/training",
            "tests/integrations",
            "tests/test_cli.py",
        ],
        "memcheck": sanitizer("memcheck"),
        "racecheck": sanitizer("racecheck"),
        "bench-solver": bench("^linear_assignment (detr|deformable|uniform 208)"),
        "bench-loss": bench("^(criterion|patched_loss|retinanet_loss|match_cost)"),
        "bench-layers": bench("^(attention|add_layer_norm|bias_relu)"),
        "bench-inference": bench("^inference (800|400)"),
        "bench-training": bench("^training_step", "^(?!.*compiled)"),
    }
    if gpu:  # none of these has a small case
        commands |= {
            "bench-large-solver": bench(
                "^linear_assignment (dino|rfdetr|dense|letr|uniform 2 |distances|products)", "^(?!.*padded)"
            ),
            "bench-compiled-2": bench("^training_step batch 2$", "compiled"),
            "bench-compiled-16": bench("^training_step batch 16$", "compiled"),
            "bench-detectors": bench("^(detector|inference COCO)", "^(?!.*compiled)"),
        }
    return commands | {
        "tune": [
            *python,
            "benchmarks/tune.py",
            *([] if gpu else ["--rehearse", "--only", "forward half 32|match_cost"]),
        ],
        "targets": [*python, "benchmarks/report.py", "--results", out, "--targets_only"],
    }


def run_stage(command, log, environment):
    with log.open("w") as output:
        if not shutil.which(command[0]):
            return f"failed: no {command[0]}"
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
        )
        try:
            return "ok" if process.wait(STAGE_SECONDS) == 0 else "failed"
        except subprocess.TimeoutExpired:
            return "timed out"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help="by default, all")
    parser.add_argument("--output_dir", type=Path, default=ROOT / "gpu_report")
    options = parser.parse_args()
    out = options.output_dir.resolve()
    out.mkdir(parents=True, exist_ok=True)

    import torch

    gpu = torch.cuda.is_available()
    commands = stages(str(out), gpu)
    if unknown := set(options.stages) - commands.keys():
        parser.error(f"no stage {', '.join(unknown)}; the stages are {', '.join(commands)}")
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    special = {"tune": {} if gpu else {"TRITON_INTERPRET": "1"}, "build": {"CUDAARCHS": "native"} if gpu else {}}
    special["memcheck"] = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # or an overrun lands in the allocator's own block

    summary_file = out / "stages.json"
    summary = json.loads(summary_file.read_text()) if summary_file.exists() else {}
    for name in options.stages or commands:
        started, log = time.monotonic(), out / f"{name}.log"
        outcome = run_stage(commands[name], log, environment | special.get(name, {}))
        summary[name] = {"outcome": outcome, "seconds": round(time.monotonic() - started), "gpu": gpu}
        summary_file.write_text(json.dumps(summary, indent=1))
        print(f"{name:<20}{outcome:<12}{summary[name]['seconds']} s", flush=True)
        if outcome != "ok" or name == "targets":
            print(log.read_text()[-(3000 if outcome != "ok" else 20000) :], flush=True)
        if name == "tune" and gpu:
            shutil.copy(ROOT / "kernels/tilings.json", out)
    return any(summary[name]["outcome"] != "ok" for name in options.stages or commands)


if __name__ == "__main__":
    sys.exit(main())
