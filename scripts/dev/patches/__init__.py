"""Maintains the patch series. CONTRIBUTING.md has the workflow."""
