"""One self-contained HTML page about a run, or about several."""

from trainctl.report.page import build_report
from trainctl.report.together import build_joint_report

__all__ = ["build_joint_report", "build_report"]
