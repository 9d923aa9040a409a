"""The attacks as Carlini and Wagner published them (arXiv 1608.04644), and nothing else.

To follow the L2 attack, read in this order:

    l2.py           the loss ‖δ‖₂² + c·f, and the search on c      Section VI-A
    descent.py      one step: the loss, its gradient, the update
    objectives.py   f                                              Section V-A
    boxes.py        the constraint x + δ ∈ [0, 1]ⁿ                 Section V-B
    optimisers.py   Adam                                           Section V-B

l0.py and linf.py build on that descent. A batch of images is N×D, with one flattened image per
row. A per-image value, such as c, is N×1.
"""
