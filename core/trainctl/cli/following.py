"""What the commands that start a run share: its flags, its upload, and following it to its end."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Callable, Iterator

import click

from trainctl.cli.completion import complete_run
from trainctl.cli.narrator import Narrator
from trainctl.cli.output import print_status_json, say, say_result, warn, write_all
from trainctl.cli.transfers import sending
from trainctl.errors import TrainctlError
from trainctl.runs.result import status_for
from trainctl.runs.tracker import Tracker
from trainctl.scheduler import Progress

_INTERRUPTED = 128 + signal.SIGINT
_FLAGS = (
    click.option("-d", "--detach", is_flag=True, help="Print the run's id and return."),
    click.option(
        "--in", "hold", metavar="HOLD", shell_complete=complete_run, help="Run on those held nodes."
    ),
    click.option(
        "--debug", is_flag=True, help="Have ranks wait at breakpoint() for `trainctl debug`."
    ),
    click.option(
        "--json",
        "as_json",
        is_flag=True,
        help="Print the status as JSON, and the job's output on stderr.",
    ),
)


def starting_flags(command: Callable[..., None]) -> Callable[..., None]:
    for flag in reversed(_FLAGS):
        command = flag(command)
    return command


def submit_and_follow(start: Callable[[Progress], Tracker], detach: bool, as_json: bool) -> None:
    try:
        with sending() as progress:
            run = start(progress)
    except KeyboardInterrupt:
        say("`trainctl status` tells whether the job was created")
        raise
    if not detach:
        click.get_current_context().exit(_follow(run, as_json))
    if as_json:
        print_status_json(status_for(run.info, "pending"))
    else:
        click.echo(run.info.id)


def _follow(run: Tracker, as_json: bool) -> int:
    info = run.info
    narrator = Narrator.on(2 if as_json else 1, info)
    interrupts: list[int] = []
    try:
        with interrupt_cancels(run, interrupts):
            nodes = f"{info.nodes} node{'s' * (info.nodes > 1)}"
            place = f"in hold {info.hold}" if info.hold else f"on {info.target or info.backend}"
            say(f"run {info.id} ({info.name}): {nodes} {place}")
            narrator.watch(run.updates(following=True))
    except KeyboardInterrupt:
        say(f"\n{_how_to_return(run)}")
        if as_json:
            print_status_json(narrator.status or status_for(info, "pending"))
        return _INTERRUPTED
    except (TrainctlError, OSError) as error:
        if interrupts and isinstance(error, BrokenPipeError):  # Ctrl-C ended `| tee` as well.
            with interrupt_cancels(run, interrupts):
                run.wait()
        if not run.record.result:
            say(_how_to_return(run))
            raise
        if not isinstance(error, BrokenPipeError):
            warn(f"the end of the output is missing: {error}")

    status = run.status()
    say_result(status)
    if run.record.output_lasts:
        say(f"  output: {info.output_dir}")
    if as_json:
        print_status_json(status)
    if interrupts and status.state == "cancelled":
        return _INTERRUPTED
    return TrainctlError.exit_code if status.exit_code is None else status.exit_code


def _how_to_return(run: Tracker) -> str:
    return (
        f"detached; run {run.info.id} goes on\n"
        f"  follow it: trainctl logs -f {run.info.id}\n"
        f"  stop it:   trainctl cancel {run.info.id}"
    )


@contextlib.contextmanager
def interrupt_cancels(run: Tracker, interrupts: list[int]) -> Iterator[None]:
    """Where the scheduler asks for it: Ctrl-C cancels, a second forces, and a third leaves."""

    def cancel(number: int, frame: object) -> None:
        interrupts.append(number)
        if len(interrupts) > 2:
            raise KeyboardInterrupt
        # Here and now, as the follower may be stuck behind a pager.
        run.cancel(force=len(interrupts) == 2)
        text = "stopping; Ctrl-C again kills at once" if len(interrupts) == 1 else "killing"
        with contextlib.suppress(OSError):
            write_all(2, f"\n{text}\n".encode())

    if not run.scheduler.stops_on_interrupt:
        yield
        return
    before = signal.signal(signal.SIGINT, cancel)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
