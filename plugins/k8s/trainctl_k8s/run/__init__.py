"""Reading a submitted job, and ending it."""
