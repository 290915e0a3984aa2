"""One self-contained HTML page about a run."""

from trainctl.report.page import build_report

__all__ = ["build_report"]
