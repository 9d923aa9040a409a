"""`attack`, and its two solvers: the published algorithms in paper/, and ours in fast/."""
