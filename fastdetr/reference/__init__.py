"""Each op in plain PyTorch (SciPy for assignment): the fallback, and the oracle for its kernel."""
