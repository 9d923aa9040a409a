"""Number formats, colours, text tables and printable figures.

These take plain tensors and strings, so that the engine's results can display themselves.
"""
