"""One training: its plan, its ranks and their checkpoints."""
