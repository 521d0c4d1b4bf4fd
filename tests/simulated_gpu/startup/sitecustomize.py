"""Python runs this first in every process under `run`. It fits each part of the simulator once that part's
package has been imported, so a process pays only for what it uses."""

import importlib
import importlib.util
import sys
from pathlib import Path

PARTS = {
    "torch": "torch_ops.install",
    "torchvision": "torch_ops.install_torchvision",
    "triton": "triton_kernels.install",
    "fastdetr._native": "solver.install",
    "fastdetr.ops.registry": "fastdetr_ops.install",
}


class AfterImport:
    """An import hook that finds nothing itself, and only adds a step to the usual loader."""

    def __init__(self):
        self.searching = set()

    def find_spec(self, name, path, target=None):
        if name not in PARTS or name in self.searching:
            return None
        self.searching.add(name)
        spec = importlib.util.find_spec(name)
        self.searching.remove(name)
        if spec is None:
            return None
        load = spec.loader.exec_module

        def load_and_install(module):
            load(module)
            part, function = PARTS[name].split(".")
            getattr(importlib.import_module(f"simulated_gpu.{part}"), function)()

        spec.loader.exec_module = load_and_install
        return spec


# By its path, since the rest of tests/ does not belong on sys.path.
package = importlib.util.spec_from_file_location("simulated_gpu", Path(__file__).parents[1] / "__init__.py")
sys.modules["simulated_gpu"] = importlib.util.module_from_spec(package)
package.loader.exec_module(sys.modules["simulated_gpu"])
sys.meta_path.insert(0, AfterImport())
