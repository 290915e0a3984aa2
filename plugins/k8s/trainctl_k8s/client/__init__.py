"""Talking to the API server. Nothing here knows what a run is."""
