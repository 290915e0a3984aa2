from __future__ import annotations

import contextlib
import signal
from collections.abc import Iterator

import click

from trainctl.cli.completion import complete_run
from trainctl.cli.job_options import JobCommand, JobFlags, job_options
from trainctl.cli.narrator import Narrator, line_writer
from trainctl.cli.output import (
    LiveLine,
    print_status_json,
    say,
    say_result,
    size,
    warn,
    write_all,
)
from trainctl.errors import TrainctlError, UsageError
from trainctl.model.plan import Plan
from trainctl.runs.catalog import Catalog, Place
from trainctl.runs.launch import launch
from trainctl.runs.result import status_for
from trainctl.runs.tracker import Tracker

_INTERRUPTED = 128 + signal.SIGINT
_WORTH_A_LINE = 10_000_000


@click.command("run", cls=JobCommand)
@job_options
@click.option("-d", "--detach", is_flag=True, help="Print the run's id and return.")
@click.option(
    "--resume",
    metavar="RUN",
    shell_complete=complete_run,
    help="Use that run's output folder, with its checkpoints.",
)
@click.option(
    "--json",
    "as_json",
    is_flag=True,
    help="Print the status as JSON, and the job's output on stderr.",
)
def command(job: JobFlags, detach: bool, resume: str | None, as_json: bool) -> None:
    """Submit a job, follow it, and exit with its code.

    Words after -- are added to the recipe's command, or with no recipe, are the command.
    """
    catalog = Catalog(warn=warn)
    if resume is None:
        plan = job.plan(registry=catalog.registry)
    else:
        plan = _plan_to_resume(job, resume, catalog)
    run = _submit(plan, catalog, exclusive=resume is not None)

    if not detach:
        click.get_current_context().exit(_follow(run, as_json))
    if as_json:
        print_status_json(status_for(run.info, "pending"))
    else:
        click.echo(run.info.id)


def _plan_to_resume(job: JobFlags, run_id: str, catalog: Catalog) -> Plan:
    place = Place(backend=job.backend, target=job.target, options=job.options)
    there = Catalog(place, warn=warn, registry=catalog.registry)
    earlier = there.find(run_id)
    info = earlier.info
    if not (status := earlier.status()).done:
        raise UsageError(
            f"run {info.id} is still {status.state}, so it cannot be resumed. "
            f"Wait for it to end, or stop it with `trainctl cancel {info.id}`."
        )
    if not earlier.record.output_lasts:
        warn(f"the output of run {info.id} was on no lasting storage, so there may be none left")
    if not job.backend and not job.target:  # Its folder means nothing anywhere else.
        job = job._replace(target=info.target, backend=None if info.target else info.backend)
    if earlier.records is None:  # Others there may have resumed it too.
        there.refuse_if_in_use(info.output_dir)
    plan = job.plan(output_dir=info.output_dir, registry=catalog.registry)
    if (plan.target, plan.backend) != (info.target, info.backend):
        warn(
            f"run {info.id} was on {info.target or info.backend}; unless {info.output_dir} is the "
            f"same folder on {plan.target or plan.backend}, this run starts from nothing"
        )
    return plan


def _submit(plan: Plan, catalog: Catalog, *, exclusive: bool) -> Tracker:
    live, told = LiveLine(), set()

    def progress(what: str, done: int, total: int) -> None:
        if done >= total:
            live.clear()
        elif live.enabled:
            live.show(f"sending {what}: {size(done)} of {size(total)}")
        elif total >= _WORTH_A_LINE and what not in told:
            told.add(what)
            say(f"sending {what}: {size(total)}")

    try:
        return launch(plan, catalog, progress, exclusive=exclusive)
    except KeyboardInterrupt:
        live.clear()
        say(f"`trainctl status {plan.run_id}` tells whether the job was created")
        raise
    finally:
        live.clear()


def _follow(run: Tracker, as_json: bool) -> int:
    info = run.info
    narrator = Narrator(info, line_writer(2 if as_json else 1))
    interrupts: list[int] = []
    try:
        with _interrupt_cancels(run, interrupts):
            nodes = f"{info.nodes} node{'s' * (info.nodes > 1)}"
            say(f"run {info.id} ({info.name}): {nodes} on {info.target or info.backend}")
            narrator.watch(run.updates(following=True))
    except KeyboardInterrupt:
        say(f"\n{_how_to_return(run)}")
        if as_json:
            print_status_json(narrator.status or status_for(info, "pending"))
        return _INTERRUPTED
    except (TrainctlError, OSError) as error:
        if interrupts and isinstance(error, BrokenPipeError):  # Ctrl-C ended `| tee` as well.
            with _interrupt_cancels(run, interrupts):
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
def _interrupt_cancels(run: Tracker, interrupts: list[int]) -> Iterator[None]:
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
