"""Builds the C++ and CUDA extension with CMake and ninja. All metadata is in pyproject.toml."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError


def pybind11_headers() -> Path:
    """torch ships the same headers, which lets an offline machine build without pybind11."""
    spec = importlib.util.find_spec("pybind11") or importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise CompileError("pybind11 is not installed")
    return Path(spec.origin).parent / "include"


def wheel_cuda_root() -> str:
    """Where NVIDIA's compiler wheels, which are build requirements, put the toolkit."""
    roots = (Path(entry, "nvidia", "cu13") for entry in sys.path)
    return next((str(root) for root in roots if (root / "bin" / "nvcc").exists()), "")


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        settings = {
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(ext.name)).resolve().parent,
            "Python_EXECUTABLE": sys.executable,
            "PYBIND11_INCLUDE_DIR": pybind11_headers(),
            "WHEEL_CUDA_ROOT": wheel_cuda_root(),
        }
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        # A kept CMake cache would point into the last build's deleted isolated environment.
        with tempfile.TemporaryDirectory() as build:
            try:
                subprocess.run(["cmake", "-S.", "-B", build, "-GNinja", *defines], check=True)
                subprocess.run(["cmake", "--build", build], check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                raise CompileError(f"{error}; without its extension, fastdetr matches with SciPy") from error


setup(
    ext_modules=[Extension("fastdetr._native", sources=[], optional=not os.environ.get("FASTDETR_REQUIRE_EXTENSION"))],
    cmdclass={"build_ext": CMakeBuild},
)
