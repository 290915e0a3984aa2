"""Stands in for boto3's listing, on the folders that neuron_cache.py uses as buckets."""

from datetime import datetime, timezone
from types import SimpleNamespace

from neuron_cache import on_disk


def list_objects_v2(Bucket, Prefix):
    bucket = on_disk(f"s3://{Bucket}")
    objects = [
        {
            "Key": str(path.relative_to(bucket)),
            "LastModified": datetime.fromtimestamp(path.stat().st_mtime, timezone.utc),
        }
        for path in bucket.glob(Prefix + "*")
    ]
    return {"Contents": objects} if objects else {}


def client(service):
    return {"s3": SimpleNamespace(list_objects_v2=list_objects_v2)}[service]
