"""From a process's output to the spool, with secrets masked."""
