"""The table of thresholds at which the planner changes solver or method.

They affect only speed, except for the limits of multipass OMP. ``benchmarks/thresholds.py`` measures the
crossovers between solvers on the current CPU and prints them beside these values, which were measured in
float32 on Zen 5 (AVX-512) and on Zen 3 (AVX2).
"""

from .._kernels.simd import REGISTER_BYTES


def _select_by_register_width(*, avx512: int, avx2: int) -> int:
    """Return the threshold for this CPU. Registers narrower than AVX-512 use the AVX2 value."""
    return avx512 if REGISTER_BYTES == 64 else avx2


# SIMD across signals. The cost of a step grows with the atom count and, with masks, with the feature count.
MIN_SIGNALS_SIMD_BATCH = 24
"""The minimum n_signals for "across_signals". Smaller batches leave most SIMD lanes unused."""
MAX_ATOMS_SIMD_BATCH = _select_by_register_width(avx512=32, avx2=24)
"""The maximum n_atoms for "across_signals".

Each pivot updates every atom in every lane, so the Gram solver is faster above this limit.
"""
MAX_FEATURES_SIMD_BATCH = 16384
"""The maximum n_features at which one SIMD group of signals fits in the L2 or L3 cache."""
MAX_FEATURES_MASKED_LASSO_SIMD_BATCH = 256
"""The maximum n_features for the masked lasso, where each pivot recomputes a Gram column per lane."""
MAX_ATOMS_LOW_DIM_SIMD_BATCH = _select_by_register_width(avx512=64, avx2=24)
"""Replaces `MAX_ATOMS_SIMD_BATCH` if the dictionary is small enough to stay in the L1 cache."""
MAX_ELEMENTS_LOW_DIM_SIMD_BATCH = 700
"""The maximum of n_atoms·n_features to which `MAX_ATOMS_LOW_DIM_SIMD_BATCH` applies."""
MAX_ATOMS_FORCED_SIMD_BATCH = 128
"""The maximum n_atoms for ``solver="across_signals"``, whose workspace is quadratic in n_atoms."""
MAX_ATOMS_MASKED_OMP_SIMD_BATCH = _select_by_register_width(avx512=128, avx2=40)
"""The maximum n_atoms for masked OMP by "across_signals".

It exceeds `MAX_ATOMS_SIMD_BATCH` because no other solver has a Gram matrix for masked signals.
"""
MAX_ELEMENTS_MASKED_OMP_SIMD_BATCH = 4096
"""The maximum of n_atoms·n_features to which `MAX_ATOMS_MASKED_OMP_SIMD_BATCH` applies."""
MAX_OMP_STEPS_SIMD_BATCH = 12
"""The maximum n_nonzero for "across_signals", whose product-form update costs O(n_nonzero²)."""

# The Gram matrix.
MAX_ATOMS_GRAM = 8192
"""The maximum n_atoms for a Gram matrix, which then occupies 256 MB in float32."""
MAX_GRAM_MEMORY_FRACTION = 0.125
"""OMP may exceed `MAX_ATOMS_GRAM` if its Gram matrix fits in this fraction of the available memory."""
MAX_ATOMS_CACHED_GRAM = 2048
"""The maximum n_atoms at which the Gram rows are read from the CPU cache instead of main memory."""
MAX_ATOM_FEATURE_RATIO_FOR_GRAM = 2
"""The maximum n_atoms / n_features for an uncached lasso Gram matrix; an atom product is O(n_features)."""
MAX_ATOM_SOLVE_RATIO_FOR_GRAM = 6
"""The maximum n_atoms / n_solves at which building the Gram matrix is amortized."""
MIN_SUPPORT_GRAM_SWITCH = 64
"""The minimum mean support size for deferring from working sets to the Gram solver.

For smaller supports, recomputing each support's Gram matrix in every round has a low cost.
"""
GRAM_SWITCH_COST_RATIO = 8
"""Working sets defer to the Gram solver when this ratio times Σ support_size² reaches n_atoms²."""

# The lasso without a Gram matrix.
MAX_ATOMS_DIRECT = 512
"""The maximum n_atoms for "direct". Above it, "working_sets" is faster than a full scan per iteration."""
MAX_FEATURES_PANEL_SCAN = 256
"""Atoms with at most this many features are scanned faster in panels than row by row."""
MIN_SIGNALS_PANELS = 3
"""The minimum n_signals that amortizes packing the atoms into panels."""
MIN_FEATURES_GRAM_BLOCK = 512
"""The minimum n_features at which the Gram entries of entering atoms are computed as one block."""
MAX_ATOM_SIGNAL_RATIO_FOR_COPY = 4
"""The atoms are copied to aligned memory if n_atoms / n_signals is at most this, which amortizes the copy."""

# The elastic net with dense codes.
MIN_SUPPORT_NEWTON = 180
"""The minimum support size at which Newton's method on the residual outperforms the active-set method."""
NEWTON_SUPPORT_MARGIN = 16
"""Newton's method has one unknown per feature, so the support must exceed n_features by this margin."""
MIN_RIDGE_EARLY_NEWTON = 0.05
"""The minimum normalized ridge penalty at which Newton's method converges quickly for any support size."""
MIN_SUPPORT_EARLY_NEWTON = 700
"""The minimum support size for Newton's method if the ridge penalty is at least `MIN_RIDGE_EARLY_NEWTON`.

It applies even if it is below n_features.
"""

# Products in int8, on CPUs with AVX2, VNNI or Arm's sdot.
MIN_FEATURES_INT8 = 64
"""The minimum n_features for int8 OMP. Rows are padded to 64 bytes, so shorter rows gain little speed."""
MAX_FEATURES_INT8 = 65536
"""The maximum n_features at which an int8 dot product cannot overflow the int32 accumulator."""
MIN_ATOMS_INT8_OMP = 1024
"""The minimum n_atoms at which the int8 speedup offsets the cost of error bounds and exact products."""
MIN_SIGNALS_INT8_OMP = 6
"""The minimum n_signals for int8 OMP, which fills a register tile and amortizes atom quantization."""
MIN_ATOMS_INT8_GRAM = 512
"""The minimum n_atoms for "gram_int8". Below it, the initial correlations are a minor cost."""
MIN_FEATURES_INT8_GRAM = 256
"""The minimum n_features for "gram_int8". Below it, the initial correlations are a minor cost."""
MIN_SIGNALS_INT8_GRAM = 24
"""The minimum n_signals for "gram_int8", which amortizes atom quantization."""
MIN_LAM_INT8_GRAM = 0.07
"""The minimum median lam for "gram_int8".

At a lower lam, the number of correlations within the quantization error of their threshold cancels the
speedup.
"""
MIN_FEATURES_LOW_LAM_INT8_GRAM = _select_by_register_width(avx512=384, avx2=256)
"""The minimum n_features at which `MIN_LAM_INT8_GRAM` applies. With fewer features, int8 saves less time."""
MIN_LAM_TIMES_ATOMS_INT8_GRAM = 200
"""The minimum of lam·n_atoms for "gram_int8" below `MIN_FEATURES_LOW_LAM_INT8_GRAM` features."""
INT8_PROBE_SIZE = 12
"""The sample size for probing int8 OMP, which rarely resolves the best atom in a coherent dictionary."""
MIN_SIGNALS_INT8_PROBE = 384
"""The minimum n_signals for running the probe, whose overhead is then about 3%."""
MIN_INT8_SUCCESS_RATE = 0.5
"""The minimum fraction of the probe on which int8 OMP must converge, or the batch runs in floating point."""
MIN_FEATURES_INT8_PASS = 33
"""The minimum n_features for an int8 pass. Below it, int16 and padded int8 rows both occupy 64 bytes."""
MIN_LAM_INT8_PASS = 0.13
"""The minimum median lam for an int8 pass, large relative to the quantization error of about 0.02."""
MAX_WORKING_SET_INT8_PASS = 256
"""The maximum capacity for an int8 pass. Above it, many near-threshold scores require int16 precision."""

# The cost model of OMP, in multiplications per signal.
GRAM_BUILD_COST_PER_ENTRY = 50
"""The cost of allocating and mirroring one entry of the Gram matrix."""
GRAM_ROW_COST_PER_ATOM = 10
"""The cost of reading one entry of a Gram row from the CPU cache."""
UNCACHED_GRAM_ROW_COST_PER_ATOM = 30
"""The cost of reading one entry of a Gram row from main memory."""
GRAM_UPDATE_COST_PER_ATOM_AND_STEP = 1.8
"""The cost of orthogonalizing one entry of a Gram row, per OMP step."""
INT8_EFFICIENCY = 1.25
"""The measured speedup of an int8 matrix product over float32, divided by `INT8_MULTIPLY_ADDS_PER_FMA`."""
INT8_SELECTION_COST_PER_ATOM = _select_by_register_width(avx512=18, avx2=36)
"""The cost of bounding one atom's gain in a step of int8 OMP."""
BATCHED_SELECTION_COST_PER_ATOM = 10
"""The cost of updating one atom's gain in a step of batched OMP."""
BATCHED_ORTHOGONALIZATION_COST_PER_FEATURE_AND_STEP = 20
"""The cost of Gram–Schmidt orthogonalization in float64, per feature and OMP step."""
BATCHED_STEP_OVERHEAD = 10_000
"""The fixed cost of one step of batched OMP."""

# Multipass OMP. Outside these limits, method="multipass" runs exact OMP.
MIN_ATOMS_MULTIPASS = 3072
"""The minimum n_atoms for multipass OMP. Below it, a Gram step is cheaper than a candidate step."""
MIN_ATOMS_SINGLE_PASS = 1536
"""Replaces `MIN_ATOMS_MULTIPASS` if ``n_passes=1``: one 8-bit pass is cheaper than the float products."""
MIN_FEATURES_MULTIPASS = 64
"""The minimum n_features. Below it, large per-step residual changes make the candidates stale."""
MAX_FEATURES_MULTIPASS = 16384
"""The maximum n_features for multipass OMP.

The 8-bit rows have a fixed norm, so their relative quantization error grows with n_features.
"""
MIN_FEATURE_NONZERO_RATIO_FOR_MULTIPASS = 4
"""The minimum n_features / n_nonzero. Below it, the correlation used for selection predicts gain poorly."""

# The principal sketch of the atoms.
FEATURES_PER_SKETCH_DIRECTION = 8
"""The initial ratio n_features / sketch_size, which bounds the speedup of a sketched pass."""
MIN_FEATURES_SKETCH = 192
"""The minimum n_features for a sketch, at which the minimum sketch_size of 64 is n_features / 3."""
MIN_ATOMS_SKETCH = 1024
"""The minimum n_atoms at which the speedup of sketched passes amortizes the range finder."""
MIN_ATOMS_PER_SKETCH_DIRECTION = 4
"""The minimum n_atoms / sketch_size. Below it, projecting a residual cancels the speedup of the pass."""
MIN_SIGNALS_PER_SKETCH_DIRECTION = 6
"""The minimum n_signals / sketch_size: the projection cost per direction, in single-signal int8 passes."""
MIN_FEATURES_PER_DOUBLED_DIRECTION = 3.5
"""The minimum n_features / sketch_size after doubling, at which the sketch still gives a speedup."""
TARGET_SKETCH_ENERGY = 0.72
"""The captured fraction of the atoms' energy below which the sketch size is doubled once."""
MIN_SKETCH_ENERGY = 0.55
"""The captured fraction of the atoms' energy below which a sketch gives loose bounds and is discarded."""
MIN_ATOM_FEATURE_RATIO_FOR_SKETCHED_PASS = 3
"""The minimum n_atoms / n_features. Below it, projecting the residuals cancels the speedup of the pass."""
MAX_REFINED_FRACTION = 0.05
"""A sketched pass saves time while at most this fraction of atoms needs a product in all coordinates."""
SINGLE_PRODUCT_COST = 8
"""The cost of a separate inner product, relative to an inner product within a pass."""
SKETCHED_SINGLE_PRODUCT_COST = 32
"""The cost of a separate inner product, relative to an inner product within a sketched pass."""
MIN_FEATURES_SKETCH_START = 4096
"""The minimum n_features at which a warm start from the sketched lasso reduces the total run time."""
MAX_LAM_SKETCH_START = 0.08
"""The maximum lam for a warm start from the sketch. At a higher lam, smaller supports cancel the speedup."""
MIN_FEATURES_PREFERRED_SKETCH_START = 3072
"""Replaces `MIN_FEATURES_SKETCH_START` under ``solver="saddle"``."""
MAX_LAM_PREFERRED_SKETCH_START = 0.12
"""Replaces `MAX_LAM_SKETCH_START` under ``solver="saddle"``."""

# Coding in the span of the atoms during learning, if features far outnumber atoms.
MIN_FEATURES_FOR_SPAN_REDUCTION = 512
"""The minimum n_features for span reduction. Below it, the signal-atom correlations are inexpensive."""
MIN_FEATURES_PER_ATOM_FOR_SPAN_REDUCTION = 8
"""The minimum n_features / n_atoms, at which the speedup far exceeds the cost of projecting the signals."""
