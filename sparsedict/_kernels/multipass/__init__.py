"""Multipass OMP: an approximation of OMP that selects several atoms per pass over the dictionary.

Each pass works in three precisions. `candidates` correlates the residual with all atoms in 8 bits, and
returns the most correlated atoms. `support` takes order-recursive steps among those candidates, from int16
inner products, and removes surplus atoms by backward elimination. `solver` recomputes the residual in
float64, and corrects the final coefficients by iterative refinement.
"""
