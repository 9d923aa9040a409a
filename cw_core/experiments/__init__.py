"""The paper's experiments as functions that return records, one question to a module."""
