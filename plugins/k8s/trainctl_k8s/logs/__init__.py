"""Reading a job's logs, from its pods and from lasting storage."""
