"""Many waiting runs in a namespace, for the price of one."""

import json
from concurrent.futures import ThreadPoolExecutor

from trainctl_k8s.client.kinds import JOB


def copy_run(api, run_id, numbers):
    """Each copy of its Job is suspended, so it has no pods."""
    (job,) = api.items(JOB, labelSelector=f"trainctl/run={run_id}")
    template = {**job["spec"]["template"], "metadata": {}}
    metadata = {key: job["metadata"][key] for key in ("name", "labels", "annotations")}
    text = json.dumps(JOB.new(metadata, spec={"suspend": True, "template": template}))

    def create(number):
        api.create(JOB, json.loads(text.replace(run_id, f"copy{number:06d}")))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(create, numbers))
