"""Programs that run in pods, on the standard library of Python 3.8. They are sent as text."""
