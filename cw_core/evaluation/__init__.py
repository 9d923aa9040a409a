"""Evaluation over many images: robust accuracy, attack statistics and their results files."""
