"""The `trainctl` command, and `python -m trainctl`."""

import atexit
import gc


def main() -> None:
    # Imports make many objects and no garbage. Looking through them, as they come and again
    # at exit, takes a third of a short command's time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    from trainctl import cli

    cli.main(prog_name="trainctl")


if __name__ == "__main__":
    main()
