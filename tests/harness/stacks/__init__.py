"""Runs the workflows of transformers, accelerate, PEFT and TRL under real launchers, on stock and with the fixes.

A process is slow to start, so each launch runs several jobs. `plan` lists them, `rank` runs them and writes down
what came of each, and the tests compare those records.
"""
