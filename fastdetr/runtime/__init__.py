"""Services that every layer uses: backends, devices, CUDA graphs, files and the log."""
