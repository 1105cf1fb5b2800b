"""Recovers a network's weights from its answers, by fitting a student that is too wide and pruning it."""
