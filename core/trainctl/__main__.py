"""`python -m trainctl`."""

from trainctl.cli import main

if __name__ == "__main__":
    main(prog_name="trainctl")
