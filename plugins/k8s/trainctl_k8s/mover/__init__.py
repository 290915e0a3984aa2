"""The data mover, through which a client reaches a job's storage."""
