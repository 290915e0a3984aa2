import random
import re
import subprocess
from types import SimpleNamespace

import pytest

from trainctl.agent.logs.bars import Bars
from trainctl.runs.selecting import Selection
from trainctl.runs.spool import SpoolFolder, SpoolReader
from trainctl.testing.scripts import printed

BAR = """\
import time, tqdm
for step in tqdm.trange(60, mininterval=0):
    time.sleep(0.03)
    if step == 30:
        tqdm.tqdm.write("half way")
print("done")
"""


def test_a_bar_redraws_on_a_terminal_and_leaves_few_lines(sandbox, terminal):
    sandbox.write("t.py", BAR)
    screen = terminal("run", "--", "python3", "t.py")
    assert screen.finish() == 0
    shown = [line for line in screen.screen() if line.startswith("[rank 0]")]
    assert [re.sub(r"\|.*", "", line) for line in shown] == [
        "[rank 0] half way",
        "[rank 0] 100%",
        "[rank 0] done",
    ]
    assert len(set(re.findall(r"\x1b\[2m\[rank 0\] +(\d+)%", screen.text))) > 2
    stored = printed(sandbox.cli("logs", code=0).stdout, 0)
    assert [re.sub(r".*\| (\d+)/60.*", r"\1", line) for line in stored] == [
        *("0", "1", "half way", "60", "done")
    ]
    assert sandbox.status()["step"] == 60


def test_only_bars_are_thinned_and_a_trainers_loss_keeps_its_step():
    def bar(count):
        return b" 5%%|#  | %d/99 [00:01<00:09,  8.72it/s]\n" % count

    other = b"step 3 [00:01]\nstep 4 [00:02]\n\n 50%\n"
    bars = Bars()
    assert bars.thin(other) == other
    thinned = bars.thin(b"".join(map(bar, range(9))) + b"   \n{'loss': 1}\n" + bar(8) + bar(9))
    assert thinned + bars.finish() == bar(0) + bar(1) + bar(8) + b"{'loss': 1}\n" + bar(9)


def test_a_bar_keeps_its_last_word_and_its_stall_whatever_its_label_shows(monkeypatch):
    def bar(count, postfix=b""):
        return b"loss 0.%d:  5%%|# | %d/60 [00:01<00:09,  8.72it/s%s]\n" % (count, count, postfix)

    now, bars = 0, Bars()
    monkeypatch.setattr("trainctl.agent.logs.bars.time", SimpleNamespace(monotonic=lambda: now))
    assert bars.thin(b"".join(map(bar, range(38)))) + bars.stalled() == bar(0) + bar(1)
    now = 3
    assert bars.stalled() + bars.stalled() == bar(37)
    ending = b"".join(map(bar, range(38, 61))) + bar(60) + bar(60, b", acc=0.9") * 2
    assert bars.thin(ending) + bars.finish() == bar(60) + bar(60, b", acc=0.9")

    slow, stored = Bars(), b""
    for step in range(12):
        stored += slow.thin(bar(step))
        now += 5
        stored += slow.stalled()
    assert stored == bar(0) + bar(1) + bar(8)


def test_a_replay_marks_attempts_where_they_began(sandbox):
    script = 'echo "in $TRAINCTL_ATTEMPT"; sleep 0.3; [ $TRAINCTL_ATTEMPT = 2 ] || kill -9 $$'
    sandbox.recipe(restarts=2, run=script)
    live = sandbox.cli("run", code=0, stderr=subprocess.STDOUT).stdout
    replay = sandbox.cli("logs", code=0, stderr=subprocess.STDOUT).stdout
    for text in (live, replay):
        marks = re.findall(r"in \d(?=\n)|restarting|attempt \d ---", text)
        assert marks == [
            *("in 0", "restarting", "attempt 2 ---", "in 1", "restarting", "attempt 3 ---", "in 2")
        ]
    assert sandbox.cli("logs", "--attempt", 2, code=0).stdout == "[rank 0] in 1\n"
    assert sandbox.cli("logs", "--attempt", 1, "-n", 5, code=0).stdout == "[rank 0] in 0\n"
    assert "count from 1" in sandbox.cli("logs", "--attempt", 4, code=2).stderr


@pytest.mark.parametrize("seed", range(6))
def test_the_tail_is_that_of_the_whole_log_and_reads_little_of_it(tmp_path, seed):
    choose, lines = random.Random(seed), {}
    for number in range(40000):
        node, attempt = choose.choice([0, 0, 0, 1]), number // 15000
        tag = choose.choice([f"[rank {2 * node}]", f"[rank {2 * node + 1}]", "[event]"])
        stamp = f"2026-01-01T00:00:{number // 1000:02}.{number % 1000:03}Z"
        text = f"{stamp} {tag} {'x' * choose.choice([1, 80, 900])}\n"
        lines.setdefault(f"node{node}-1-attempt{attempt}.log", []).append(text)
    for name, own in lines.items():
        (tmp_path / name).write_text("".join(own))

    class Counting(SpoolFolder):
        read_bytes = 0

        def read(self, ranges):
            self.read_bytes += sum(length for _, length in ranges.values())
            return super().read(ranges)

    ranks, count, files = choose.choice([(), (3,)]), choose.choice([0, 1, 10]), Counting(tmp_path)
    wanted = [x for own in lines.values() for x in own if ("[rank 3]" if ranks else "[rank") in x]
    last = Selection(ranks, (), None).last(SpoolReader(files, [1] if ranks else None), count)
    assert last.lines.decode() == "".join(sorted(wanted)[len(wanted) - count :])
    assert files.read_bytes < 1 << 20
