"""What runs and where: the layers of configuration, the scheduler, the machine and storage."""
