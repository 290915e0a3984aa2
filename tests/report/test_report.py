"""The HTML report."""

import json
import re
from html.parser import HTMLParser

import pytest

from report.kit import WHERE, event, log
from trainctl import Failure, Status, UsageError
from trainctl.report.charts import plot
from trainctl.report.digest import LogDigest
from trainctl.report.metrics import Series
from trainctl.report.page import report_on
from trainctl.runs.follow import Update

MARKUP = '</pre><script>x</script><img src="x">'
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


def read(lines, *patterns, source="rank 0"):
    digest = LogDigest(patterns)
    digest.read(
        [Update(lines=log((1, line) for line in lines).replace(b"rank 0", source.encode()))]
    )
    return digest.metrics.series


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
    report = json.loads(sandbox.cli("report", "--json", code=0).stdout)
    assert 0 <= report["goodput"] < 1
    assert [(row["kind"], row["failures"]) for row in report["lost_by_cause"]] == [("exit", 2)]
    assert [row["host"] for row in report["lost_by_host"]] == [sandbox.status()["failure"]["host"]]
    with open(report["path"], encoding="utf-8") as file:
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
    series = read(
        [MEGATRON.format(201 + n, loss) for n, loss in enumerate(losses)], source="rank 63"
    )
    assert (series["loss"].stretches, series["loss"].not_finite) == ([[(201, 2.373574)]], [203])
    assert series["step_time"].stretches == [[(step, 1.3915) for step in (201, 202, 203)]]


def test_the_lowest_rank_speaks_for_all_and_a_rehearsal_for_none():
    lines = [(1, f"step 1 loss {rank}", f"rank {rank}") for rank in (2, 1, 3)]
    digest = LogDigest()
    digest.read([Update(lines=log([*lines, (1, "step 1 loss 0", "node 0 precompile")]))])
    assert digest.metrics.series["loss"].stretches == [[(1, 1)]]


def test_a_job_that_shrank_keeps_the_losses_of_its_earlier_last_rank():
    events = [event("phase", 10 * n, attempt=n, phase="train") for n in (0, 1)]
    lines = log([(1, "step 1 loss 5", "rank 63"), (11, "step 2 loss 4", "rank 47")])
    digest = LogDigest()
    digest.read([Update(lines=lines, events=events)])
    assert digest.metrics.series["loss"].stretches == [[(1, 5), (2, 4)]]


def test_a_users_pattern_may_count_steps_and_name_any_number():
    series = read(["acc=0.5, x", "acc=n/a", "not acc=3", "acc=0.75"], r"^acc=(?P<accuracy>\S+)")
    assert series["accuracy"].stretches == [[(1, 0.5), (2, 0.75)]]
    for pattern in ("(", r"(?P<step>\d+) (\S+)"):
        with pytest.raises(UsageError, match="--pattern"):
            LogDigest([pattern])


@pytest.mark.parametrize(
    "values", [["0"], ["nan"], ["3", "3"], ["-1e308", "1e308"], ["1e-320", "2e-320"], ["inf", "1"]]
)
@pytest.mark.parametrize("name", ["loss", "step_time"])
def test_any_numbers_are_drawn_inside_the_plot(name, values):
    drawn = plot(name, read(values, rf"(?P<{name}>\S+)")[name])
    assert 2 <= len(drawn.y_ticks) <= 9
    assert all(56 <= x <= 448 and 12 <= y <= 212 for line in drawn.lines for x, y in line)


def test_a_long_series_is_thinned_and_keeps_its_spike():
    series = Series()
    for step in range(50_000):
        series.add(step, 50 if step == 7777 else 2)
    assert sum(map(len, series.stretches)) <= 20_000
    drawn = plot("loss", series)
    assert len(drawn.lines[0]) < 1300
    assert min(y for _, y in drawn.lines[0]) == drawn.y(50)


def test_a_pattern_that_never_ends_is_given_up(monkeypatch):
    monkeypatch.setattr("trainctl.report.digest._PATIENCE", 0.02)
    digest = LogDigest(step_pattern=r"(\w+ ?)+: (?P<step>\d+)")
    digest.read([Update(lines=log([(1, "a" * 80)]))])
    assert "too slow" in digest.warnings[0]


def test_a_chattering_hang_is_drawn_from_its_last_step():
    events = [
        event("phase", 0, phase="train"),
        event("phase", 700, phase="stop"),
        event("restart", 700, attempt=1, failure={"kind": "hang", "message": "m"}),
        event("phase", 700, attempt=1, phase="train"),
        event("verdict", 1000, attempt=1),
    ]
    digest = LogDigest()
    lines = log([(100, "step 1"), (200, "x"), (699, "x")])
    digest.read([Update(lines=lines, events=events)])
    status = Status(nodes=1, state="succeeded", **WHERE)
    assert "attempt 1: hung 10m" in Page(report_on(status, digest).page).text


def test_a_large_job_draws_a_sample_with_the_node_that_failed():
    cause = {"kind": "exit", "message": "m", "node": 777}
    events = [event("phase", 1, node, phase="train") for node in range(1024)]
    events += [event("verdict", 9, node, failure=cause) for node in range(1024)]
    digest = LogDigest([])
    digest.read([Update(events=events)])
    status = Status(nodes=1024, state="failed", failure=Failure(**cause), **WHERE)
    text = Page(report_on(status, digest).page).text
    assert len(re.findall(r"node \d+, attempt 1: train 8s", text)) == 129
    assert "node 777, attempt 1" in text and "129 of 1024 nodes" in text
