"""All that differs between releases of DeepSpeed and torch, and other libraries' quirks."""
