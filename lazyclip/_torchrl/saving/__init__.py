"""Finds the episodes in a replay buffer or a tensordict, for the writer."""
