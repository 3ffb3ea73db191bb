"""Runs real jobs on stock DeepSpeed and with the fixes. They are too long for CI, or need packages that it lacks."""
