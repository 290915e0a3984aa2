"""The work around a run, which the command line and the Python API share."""
