"""Detectors, their losses, the training loop and the metrics."""
