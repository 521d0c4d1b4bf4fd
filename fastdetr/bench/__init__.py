"""The workloads and timing behind `fastdetr bench` and benchmarks/."""
