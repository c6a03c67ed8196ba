"""The names of the solvers and screening rules. This module has no imports, for a fast CLI start-up."""

STATIC_RULES = ("st1", "st2", "st3", "dome", "edpp")
SCREENINGS = ("auto", "none", "gap_safe", *STATIC_RULES)
LASSO_SOLVERS = ("across_signals", "gram", "gram_int8", "direct", "working_sets", "sketch")
OMP_METHODS = ("exact", "multipass")
OMP_SOLVERS = ("across_signals", "gram", "batched", "batched_int8")
JOINT_OMP_SOLVERS = ("gram", "batched")
BLOCK_SCREENINGS = ("auto", "none", "gap_safe")
BLOCK_SOLVERS = ("block_gram", "block_direct")
