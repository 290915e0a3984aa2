"""The bulk operations on log lines, against the obvious way of doing each line by line."""

import random

from trainctl import LogLine, SpoolFolder, SpoolReader
from trainctl.agent.protocol.events import stamp
from trainctl.runs.log_lines import last_lines, of_ranks, parse_lines, without_stamps
from trainctl.runs.spool import split_events

STAMP = b"2026-01-01T00:00:00.000Z "
EVENT = b'[event] {"type": "note", "time": 1, "node": 0}'
TEXTS = [b"", b"\xff\xfe", b"a\rb", b"[rank 1] x", EVENT, STAMP + EVENT, b"\x0b\x1c\xc2\x85"]


def test_bulk_operations_agree_with_plain_ones():
    choose = random.Random(0)
    for _ in range(200):
        sources = [b"[rank 1] ", b"[rank 10] ", b"[rank 2] ", b"[node 1 build] "]
        lines = [
            STAMP + choose.choice(sources) + choose.choice(TEXTS) + b"\n"
            for _ in range(choose.randrange(12))
        ]
        mixed, count = list(lines), choose.randrange(3)
        for _ in range(count):
            mixed.insert(choose.randint(0, len(mixed)), STAMP + EVENT + b"\n")
        text, events = split_events(b"".join(mixed))
        assert (text, len(events)) == (b"".join(lines), count)
        assert without_stamps(text) == b"".join(line[len(STAMP) :] for line in lines)
        assert of_ranks(text, [1]) == b"".join(x for x in lines if x.startswith(STAMP + sources[0]))
        assert len(list(parse_lines(text, None))) == len(lines)
        cut, tail = choose.randint(0, len(lines)), choose.randrange(14)
        chunks = [b"".join(lines[:cut]), b"", b"".join(lines[cut:])]
        assert last_lines(chunks, tail) == b"".join(lines[max(len(lines) - tail, 0) :])


def test_a_torn_event_is_dropped_and_the_rest_kept():
    lines = [EVENT[:20], b"[event] 5", b"[rank 0] kept", EVENT]
    text, events = split_events(b"".join(STAMP + line + b"\n" for line in lines))
    assert (text, [event["type"] for event in events]) == (STAMP + b"[rank 0] kept\n", ["note"])


def test_a_line_knows_its_rank_node_and_step():
    chunk = STAMP + b"[rank 5]  two spaces\n" + STAMP + b"[node 1 pip] \xff\ntorn\n"
    time = STAMP.decode().strip()
    assert list(parse_lines(chunk, 4)) == [
        LogLine(text=" two spaces", time=time, rank=5, node=1),
        LogLine(text="\ufffd", time=time, node=1, step="pip"),
        LogLine(text="torn"),
    ]


def test_nodes_logs_are_merged_by_time_over_many_reads(tmp_path):
    choose, everything = random.Random(0), []
    for node in range(3):
        lines = [
            stamp(second + node / 4) + b"[rank %d] %d %s\n" % (node, number, b"x" * width)
            for second in range(60)
            for width in [choose.choice([0, 50, 3000])]
            for number in range(choose.choice([1, 2, 150]))
        ]
        (tmp_path / f"node{node}-1-attempt0.log").write_bytes(b"".join(lines) + b"unfinished")
        everything += lines
    chunks = list(SpoolReader(SpoolFolder(tmp_path)).drain())
    assert len(chunks) > 1
    expected = sorted(everything, key=lambda line: line[: len(STAMP)])
    assert b"".join(chunks).splitlines(keepends=True) == expected


def test_stamps_go_from_batches_of_any_size_and_order_and_torn_lines_stay():
    choose = random.Random(0)
    for _ in range(100):
        lines, bare = [], []
        for _ in range(choose.randrange(8)):
            text, count = b"[rank 0] " + choose.choice(TEXTS) + b"\n", choose.choice([1, 3, 500])
            torn = [choose.choice([b"\n", b"2026-01\n"])] * choose.choice([0, 0, 1, 30])
            lines += [stamp(choose.randrange(3)) + text] * count + torn
            bare += [text] * count + torn
        assert without_stamps(b"".join(lines)) == b"".join(bare)
