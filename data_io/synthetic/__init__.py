"""Generated imagery, for the demo, the tests and the benchmarks. Figures from it are synthetic."""
