"""Generated imagery, for the demo, the tests and the benchmarks.

Scores on it say nothing of real imagery.
"""
