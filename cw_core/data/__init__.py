"""Labelled samples, image decoding and preprocessing, and masks."""
