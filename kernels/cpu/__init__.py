"""CPU kernels in Numba. Each gives a token the same bits whatever else is in its batch."""
