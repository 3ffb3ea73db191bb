"""Tools for working on the project. Run each from the root, as `python -m scripts.dev.NAME`."""
