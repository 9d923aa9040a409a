"""Wrapping and copying the caller's model, reading its outputs, and seeding its RNGs."""
