"""Reading steps and losses from lines as trainers print them."""

import math

import pytest

from trainctl.agent.logs.step_formats import StepCounter, nan_lines, read_line, step_lines
from trainctl.model.step_pattern import step_pattern

MEGATRON = (
    " [2026-03-01 09:00:00] iteration       30/     500 | consumed samples:       205824 |"
    " elapsed time per iteration (ms): 812.5 | learning rate: 1.507E-05 |{} loss scale: 1.0 |"
    " grad norm: 0.811 | number of skipped iterations:   0 | number of nan iterations:   {} |"
)
TITAN = "[titan] 2026-03-01 - root - INFO - \x1b[31mstep: 20  \x1b[32mloss: {:7.4f}  \x1b[39m"


def bar(step, total):
    return f"{100 * step // total:3}%|██▌       | {step}/{total} [00:01<00:01,  8.72it/s]"


def counted(lines):
    """As the agent reads them, so that the search for likely lines is tested too."""
    counter = StepCounter()
    likely = reversed(list(step_lines("".join(f"{line}\n" for line in lines).encode())))
    taken = (counter.take(reading) for reading in map(read_line, likely) if reading)
    return [reading[:3] for reading in taken if reading]


@pytest.mark.parametrize(
    ("line", "reading"),
    [
        (MEGATRON.format(" lm loss: 2.5E+00 |", 0), (30, 2.5, 0.8125)),
        (MEGATRON.format("", 0), (30, None, 0.8125)),
        (TITAN.format(7.125), (20, 7.125, None)),
        ("iter 7: loss 2.1000, time 35.00ms, mfu 1.20%", (7, 2.1, 0.035)),
        ("step 250: train loss 1.9000, val loss 2.0000", (250, 1.9, None)),
        ("step 12 loss 0.9 step_time 0.1", (12, 0.9, 0.1)),
        ("{'loss': 0.4, 'global_step': 15}", (15, 0.4, None)),
        ("{'loss': '0.5229', 'grad_norm': '1.145', 'epoch': '0.25'}", (None, 0.5229, None)),
        ("Step \x1b[1m1,200\x1b[0m val_loss=3 train/loss=tensor(2.5)", (1200, 2.5, None)),
        (bar(5, 20), (5, None, None)),
    ],
)
def test_a_step_is_read(line, reading):
    assert counted([line, "saving"]) == [reading]


@pytest.mark.parametrize(
    "line",
    [
        "35 ms/step 4",
        "time per step: 4",
        "step: 0.25",
        "--save-step 100 max_step=9",
        "resumed from step 12",
        "Evaluating iter 3/100",
        "\x1b[33mvalidate step: 20  \x1b[32mloss:  7.1000",
        "Loading checkpoint shards: " + bar(1, 2),
        bar(0, 20),
        bar(6, 30) + "\x1b[A",
    ],
)
def test_this_is_no_step(line):
    assert counted([line]) == []


def test_the_trainers_bar_is_the_one_that_its_losses_interrupt():
    lines = [bar(2, 20), "{'loss': '0.5'}", bar(20, 20), bar(6, 30), bar(30, 30)]
    assert counted(lines) == [(2, None, None), (2, 0.5, None), (20, None, None)]


@pytest.mark.parametrize(
    ("line", "diverged"),
    [
        (MEGATRON.format("", 1), True),
        (TITAN.format(math.nan), True),
        ("iter 7: loss -inf, time 35.00ms", True),
        ("{'loss': 'nan', 'grad_norm': 'nan'}", True),
        ("step 3 Loss=NaN", True),
        (MEGATRON.format(" lm loss: 2.5E+00 |", 0), False),
        ("{'loss': '0.5', 'grad_norm': 'nan'}", False),
        ("step 3 best loss inf best_loss=inf", False),
        ("step 3 loss info follows", False),
    ],
)
def test_a_loss_that_is_not_finite(line, diverged):
    readings = filter(None, map(read_line, nan_lines(f"before\n{line}\nafter\n".encode())))
    losses = [reading.loss for reading in readings if reading.loss is not None]
    assert any(not math.isfinite(loss) for loss in losses) == diverged


@pytest.mark.parametrize(
    "pattern",
    ["(", r"it (\d+)", r"(?P<step>\d++)", r"(?>a)(?P<step>\d+)", r"(?P<step>\d{1,9}+)"],
)
def test_a_pattern_that_cannot_serve_is_refused(pattern):
    with pytest.raises(ValueError, match=r"no regular expression|named step|3\.8"):
        step_pattern(pattern)


@pytest.mark.parametrize(
    "pattern", [r"\++(?P<step>\d+)", r"[*+]+ (?P<step>\d+?)\\z", r"(?P<step>.)"]
)
def test_what_only_looks_like_newer_syntax_is_accepted(pattern):
    step_pattern(pattern)
