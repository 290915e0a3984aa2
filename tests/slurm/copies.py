"""Many ended runs in a `workdir`, for the price of one."""

import shutil


def copy_run(workdir, run_id, numbers):
    """Slurm has forgotten each copy, as it has most ended jobs."""
    for number in numbers:
        new_id = f"copy{number:06d}"
        for part in ("jobs", "runs"):
            folder = shutil.copytree(workdir / part / run_id, workdir / part / new_id)
            (folder / "job-id").write_text(f"{9_000_000 + number}\n")
            described = folder / "run.json"
            described.write_text(described.read_text().replace(f'"{run_id}"', f'"{new_id}"'))
