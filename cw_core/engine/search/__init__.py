"""The optimisation loop, its trace, quantisation, and the runner that verifies results."""
