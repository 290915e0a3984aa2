"""The HTML report."""

import json
import re
from html.parser import HTMLParser

import pytest

from trainctl import Failure, LogLine, Status, UsageError
from trainctl.agent.protocol.events import stamp
from trainctl.report.charts import plot
from trainctl.report.metrics import Metrics
from trainctl.report.page import LogDigest, render_page
from trainctl.report.timeline import spans_of, time_by_phase
from trainctl.runs.events import typed_events
from trainctl.runs.follow import Update

MARKUP = '</pre><script>x</script><img src="x">'
WHERE = {
    "id": "i",
    "name": "n",
    "backend": "b",
    "scheduler": "s",
    "target": None,
    "output_dir": "/o",
    "created": 0,
}
MEGATRON = (
    " [2026-03-01 09:00:00] iteration {:8d}/  250000 | consumed samples:       205824 |"
    " elapsed time per iteration (ms): 1391.5 | learning rate: 1.507E-05 |"
    " global batch size:  1024 |{} loss scale: 1.0 | grad norm: 0.811 |"
)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data


def read(lines, *patterns, rank=0):
    metrics = Metrics(patterns)
    for line in lines:
        metrics.read(line if isinstance(line, LogLine) else LogLine(text=line, rank=rank))
    return metrics.series


def event(kind, time, node=0, attempt=0, requeues=0, **fields):
    where = {"node": node, "attempt": attempt, "requeues": requeues}
    state = {"state": "failed" if "failure" in fields else "succeeded"}
    (typed,) = typed_events([{"type": kind, "time": time, **where, **state, **fields}])
    return typed


def test_a_real_run_with_a_restart_and_markup_in_its_log(sandbox):
    script = """
    for i in 1 2 3; do echo "step $i loss 2.$((9 - i)) step_time 0.5"; done
    printed="$TRAINCTL_OUTPUT_DIR/printed$TRAINCTL_ATTEMPT"
    if [ "$RANK" = 0 ]; then touch "$printed"; exit; fi
    until [ -e "$printed" ]; do sleep 0.05; done  # or the failure could stop rank 0 first
    echo "$MARKUP"; exit $((7 + TRAINCTL_ATTEMPT))
    """
    sandbox.recipe(name="<b>&x", nodes=2, restarts=1, env={"MARKUP": MARKUP}, run=script)
    sandbox.cli("run", code=8)
    path = json.loads(sandbox.cli("report", "--json", code=0).stdout)["path"]
    with open(path, encoding="utf-8") as file:
        page = Page(file.read())
    assert {"script", "img", "link"}.isdisjoint(page.tags)
    assert {"src", "href"}.isdisjoint(page.attributes)
    expected = [MARKUP, "<b>&x", "node 1, attempt 2: train", "restarted in place", "median 0.5 s"]
    assert [text for text in [*expected, "ended the run"] if text not in page.text] == []
    assert (page.tags.count("circle"), page.tags.count("polyline")) == (2, 4)

    done = sandbox.cli("report", "--output", "-", "--pattern", r"nll (?P<loss>\S+)", code=0)
    assert "no log line gave a number" in done.stderr
    assert "polyline" not in Page(done.stdout).tags
    assert "--output" in sandbox.cli("report", "-o", "page.html", code=2).stderr


def test_megatrons_format():
    losses = [" lm loss: 2.373574E+00 |", "", " lm loss: NAN |"]
    series = read([MEGATRON.format(201 + n, loss) for n, loss in enumerate(losses)], rank=63)
    assert (series["loss"].stretches, series["loss"].not_finite) == ([[(201, 2.373574)]], [203])
    assert series["step_time"].stretches == [[(step, 1.3915) for step in (201, 202, 203)]]


def test_the_lowest_rank_speaks_for_all_and_a_rehearsal_for_none():
    lines = [LogLine(text=f"step 1 loss {rank}", rank=rank) for rank in (2, 1, 3)]
    lines.append(LogLine(text="step 1 loss 0", node=0, step="precompile"))
    assert read(lines)["loss"].stretches == [[(1, 1)]]


def test_a_users_pattern_may_count_steps_and_name_any_number():
    series = read(["acc=0.5, x", "acc=n/a", "not acc=3", "acc=0.75"], r"^acc=(?P<accuracy>\S+)")
    assert series["accuracy"].stretches == [[(1, 0.5), (2, 0.75)]]
    for pattern in ("(", r"(?P<step>\d+) (\S+)"):
        with pytest.raises(UsageError, match="--pattern"):
            Metrics([pattern])


@pytest.mark.parametrize(
    "values", [["0"], ["nan"], ["3", "3"], ["-1e308", "1e308"], ["1e-320", "2e-320"], ["inf", "1"]]
)
@pytest.mark.parametrize("name", ["loss", "step_time"])
def test_any_numbers_are_drawn_inside_the_plot(name, values):
    drawn = plot(name, read(values, rf"(?P<{name}>\S+)")[name])
    assert 2 <= len(drawn.y_ticks) <= 9
    assert all(56 <= x <= 448 and 12 <= y <= 212 for line in drawn.lines for x, y in line)


def test_a_long_series_is_thinned_and_keeps_its_spike():
    lines = [f"step {n} loss {50 if n == 7777 else 2}" for n in range(20_000)]
    drawn = plot("loss", read(lines)["loss"])
    assert len(drawn.lines[0]) < 1300
    assert min(y for _, y in drawn.lines[0]) == drawn.y(50)


def test_the_queue_after_a_killed_agent_is_not_training():
    events = [
        event("start", 10),
        event("phase", 10, phase="compile"),
        event("phase", 20, phase="train"),
        event("start", 500, attempt=1, requeues=1),
        event("phase", 500, attempt=1, requeues=1, phase="train"),
        event("verdict", 600, attempt=1, requeues=1),
    ]
    spans = spans_of(events, [10, 20, 100, 499.9995, 500, 600], 600)
    assert time_by_phase(spans, 600) == {"waiting": 410, "compile": 10, "train": 180}


def test_the_silence_of_a_hang_is_lost_time():
    hang = {"kind": "hang", "message": "m"}
    events = [
        event("phase", 0, phase="train"),
        event("phase", 700, phase="stop"),
        event("restart", 700, attempt=1, failure=hang),
        event("phase", 700, attempt=1, phase="train"),
        event("verdict", 1000, attempt=1),
    ]
    digest = LogDigest([])
    lines = b"".join(stamp(time) + b"[rank 0] x\n" for time in (50, 100, 699, 800))
    digest.read([Update(lines=lines, events=events)])
    text = Page(render_page(Status(nodes=1, state="succeeded", **WHERE), digest)).text
    assert "hung 10m" in text and "training, 40.0%" in text


def test_a_large_job_draws_a_sample_with_the_node_that_failed():
    cause = {"kind": "exit", "message": "m", "node": 777}
    events = [event("phase", 1, node, phase="train") for node in range(1024)]
    events += [event("verdict", 9, node, failure=cause) for node in range(1024)]
    digest = LogDigest([])
    digest.read([Update(events=events)])
    status = Status(nodes=1024, state="failed", failure=Failure(**cause), **WHERE)
    text = Page(render_page(status, digest)).text
    assert len(re.findall(r"node \d+, attempt 1: train 8s", text)) == 129
    assert "node 777, attempt 1" in text and "129 of 1024 nodes" in text
