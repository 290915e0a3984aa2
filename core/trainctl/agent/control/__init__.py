"""Agreeing with the other members on what happens next."""
