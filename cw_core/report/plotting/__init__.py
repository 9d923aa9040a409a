"""Plotting primitives that the views share: charts, colours, curves, images and viewer frames."""
