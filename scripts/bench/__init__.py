"""The benchmarks and their parts. Run each from the root, as `python -m scripts.bench.NAME`."""
