"""The recorder, its hooks and its checkpoints."""
