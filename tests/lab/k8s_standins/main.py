"""The one process that holds every stand-in."""

import logging
import threading

from . import admission, drivers, gangs, jobset, jobset_rules, kueue, pytorchjob, pytorchjob_rules
from .api import Api
from .trainer import Trainer


def serve(state, address, shared, image, real):
    """Run until killed, leaving out the controllers of which the lab has the `real` ones.

    `state` holds the credentials, and the marks that the lab waits for.
    """
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    api = Api(state / "stand-ins.conf")
    trainer = Trainer(api, image, state / "trainer")
    webhooks = [
        *(() if "jobset" in real else jobset_rules.WEBHOOKS),
        *pytorchjob_rules.WEBHOOKS,
        *trainer.webhooks(),
        *(() if "kueue" in real else kueue.webhooks(trainer)),
        *drivers.webhooks(shared / "buckets"),
    ]
    admission.serve(api, webhooks, address, state)
    for stand_in in (pytorchjob, trainer, drivers, gangs):
        stand_in.start(api)
    if "jobset" not in real:
        jobset.start(api)
    if "kueue" not in real:
        kueue.start(api, trainer)
    (state / "running/stand-ins").touch()
    threading.Event().wait()
