"""Code snapshots: working trees and git sources, stored as packs that are named by content."""

from trainctl.snapshot.git import redact_url
from trainctl.snapshot.store import Blob, store_bytes
from trainctl.snapshot.take import Snapshot, Tree, take_snapshot

__all__ = ["Blob", "Snapshot", "Tree", "redact_url", "store_bytes", "take_snapshot"]
