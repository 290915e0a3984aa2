import pytest


@pytest.mark.parametrize(
    ("keys", "folder"),
    [
        ("", "/shared/outputs/n/ID"),
        ("mounts: {m: {path: /, read_only: true}}", "/shared/outputs/n/ID"),
        ("output_root: /big/", "/big/n/ID"),
        ("mounts: {m: {claim: c}}\noutput_root: m/team", "/mnt/m/team/n/ID"),
        ("mounts: {m: /m}\noutput_root: /big\noutput_dir: m/exact", "/m/exact"),
    ],
)
def test_the_output_folder(planner, keys, folder):
    plan = planner(f"run: t\nname: n\n{keys}")
    assert (plan.output_dir.replace(plan.run_id, "ID"), plan.output_lasts) == (folder, True)
    assert planner(f"run: t\n{keys}", output_dir="/earlier").output_dir == "/earlier"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("mounts: [data]", "trainctl.yaml:2: mounts: nothing binds the mount 'data'"),
        ("output_root: runs", "neither a bound mount nor an absolute path"),
        ("output_root: gs://runs", "bind the bucket as a mount"),
        ("mounts: {m: {claim: c, read_only: true}}\noutput_root: m", "read-only"),
        ("mounts: {a: {claim: a, at: /x}, b: {claim: b, at: /x/}}", "would both be /x"),
        ("mounts: {a-b: /a, a_b: /b}", "would both be TRAINCTL_MOUNT_A_B"),
    ],
)
def test_storage_that_cannot_work(planner, keys, expected):
    assert expected in planner.error(f"run: t\n{keys}")


def test_local_mounts_must_be_folders_that_exist(planner):
    for more in ("", "output_root: d"):
        assert "no folder" in planner.error(f"run: t\nmounts: {{d: gone}}\n{more}", backend="local")
    assert "--mount d=PATH" in planner.error("run: t\nmounts: {d: {claim: c}}", backend="local")
