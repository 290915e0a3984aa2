"""Runs after submission: their records, state, logs and reports."""
