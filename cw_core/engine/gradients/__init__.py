"""Detecting gradient masking, and computing useful gradients despite it (BPDA, EOT)."""
