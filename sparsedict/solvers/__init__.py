"""The solvers, their thresholds, the thread driver and prepared atoms."""
