"""Asking about a cluster, checking it, and sending a job to it."""
