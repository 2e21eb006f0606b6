"""Sweeps: grids of runs that are validated together and distributed over cores, GPUs or machines."""
