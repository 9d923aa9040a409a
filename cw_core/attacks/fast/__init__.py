"""The fast solver, which is ours and not the paper's. Start with solver.py."""
