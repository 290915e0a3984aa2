"""Held nodes: each member of a hold starts an agent of its own for each run, its guest."""
