"""Reading the logs of many nodes a little at a time."""

from trainctl import SpoolFolder, SpoolReader
from trainctl.agent.protocol.events import stamp


def test_many_large_logs_come_whole_in_order_and_in_small_reads(tmp_path, monkeypatch):
    for name, size in {"_READ_BUDGET": 1000, "_LARGEST_BUDGET": 4000, "_SMALLEST_READ": 50}.items():
        monkeypatch.setattr(f"trainctl.runs.spool.{name}", size)
    written = []
    for node in range(20):
        times = range(node, 2000, 20 if node else 2)
        lines = [stamp(time + node / 100) + b"[rank %d] x\n" % node for time in times]
        if node == 7:  # Far longer than its share, and in a log that then has little left.
            lines[-3] = lines[-3].replace(b"x", b"x" * 9000)
        (tmp_path / f"node{node}-1-attempt0.log").write_bytes(b"".join(lines))
        written += lines
    chunks = list(SpoolReader(SpoolFolder(tmp_path)).drain())
    assert b"".join(chunks).splitlines(keepends=True) == sorted(written)
    assert max(map(len, chunks)) < 9000 + 5000
