"""``ds_overlay status``: which fixes a training script would get here, and with a given config."""
