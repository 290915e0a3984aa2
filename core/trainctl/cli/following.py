"""What the commands that start a run share: its flags, its upload, and following it to its end."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import threading
from collections.abc import Callable, Iterator

import click

from trainctl.cli.completion import complete_run
from trainctl.cli.narrator import Narrator
from trainctl.cli.output import print_status_json, say, say_result, warn, write_all
from trainctl.cli.transfers import sending
from trainctl.errors import TrainctlError, UsageError
from trainctl.runs.launch import Client
from trainctl.runs.leaving import cancelling_on_exit
from trainctl.runs.result import status_for
from trainctl.runs.tracker import Tracker
from trainctl.scheduler import Progress

_INTERRUPTED = 128 + signal.SIGINT
_FLAGS = (
    click.option("-d", "--detach", is_flag=True, help="Print the run's id and return."),
    click.option(
        "--cancel-on-exit", is_flag=True, help="Cancel it if this command is stopped or fails."
    ),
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


@contextlib.contextmanager
def attending(detach: bool, cancel_on_exit: bool) -> Iterator[Client]:
    """This command, as the client of the runs that it starts."""
    if detach and cancel_on_exit:
        raise UsageError("with --detach, --cancel-on-exit would cancel at once; leave one out")
    client = Client(stays=not detach)
    if not cancel_on_exit:
        yield client
        return
    with cancelling_on_exit(client.runs, say):
        threading.Thread(target=_hang_up_with_the_reader, daemon=True).start()
        yield client


def _hang_up_with_the_reader() -> None:
    """Or a closed pipe would be noticed only when the job next prints."""
    watch = select.poll()
    for descriptor in (1, 2):
        watch.register(descriptor, 0)
    if any(event & (select.POLLERR | select.POLLHUP) for _, event in watch.poll()):
        os.kill(os.getpid(), signal.SIGHUP)


def submit_and_follow(
    start: Callable[[Progress, Client], Tracker], detach: bool, cancel_on_exit: bool, as_json: bool
) -> None:
    with attending(detach, cancel_on_exit) as client:
        try:
            with sending() as progress:
                run = start(progress, client)
        except KeyboardInterrupt:
            if client.runs:
                say("`trainctl status` tells whether the job was created")
            raise
        if not detach and not run.record.result:
            click.get_current_context().exit(_follow(run, as_json, goes_on=not cancel_on_exit))
    status = run.record.result or status_for(run.info, "pending")
    if as_json:
        print_status_json(status)
    elif detach:
        click.echo(run.info.id)
    if status.done:  # The run that it was to follow did not succeed.
        say_result(status)
        click.get_current_context().exit(status.exit_code or 0)


def _follow(run: Tracker, as_json: bool, *, goes_on: bool) -> int:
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
        say(f"\n{_how_to_return(run)}" if goes_on else "")
        if as_json:
            print_status_json(narrator.status or status_for(info, "pending"))
        return _INTERRUPTED
    except (TrainctlError, OSError) as error:
        if interrupts and isinstance(error, BrokenPipeError):  # Ctrl-C ended `| tee` as well.
            with interrupt_cancels(run, interrupts):
                run.wait()
        if not run.record.result:
            if goes_on:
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


def interrupt_cancels(
    run: Tracker, interrupts: list[int]
) -> contextlib.AbstractContextManager[None]:
    """Only where the scheduler asks for it."""
    if not run.scheduler.stops_on_interrupt:
        return contextlib.nullcontext()
    return interrupt_calls(lambda force: run.cancel(force=force), interrupts)


@contextlib.contextmanager
def interrupt_calls(stop: Callable[[bool], None], interrupts: list[int]) -> Iterator[None]:
    """Ctrl-C cancels, a second forces, and a third leaves."""

    def cancel(number: int, frame: object) -> None:
        interrupts.append(number)
        if len(interrupts) > 2:
            raise KeyboardInterrupt
        # Here and now, as the follower may be stuck behind a pager.
        stop(len(interrupts) == 2)
        text = "stopping; Ctrl-C again kills at once" if len(interrupts) == 1 else "killing"
        with contextlib.suppress(OSError):
            write_all(2, f"\n{text}\n".encode())

    before = signal.signal(signal.SIGINT, cancel)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
