"""The ranks of tests/pinned: a short job in a real stack, which calls nothing of the overlay."""
