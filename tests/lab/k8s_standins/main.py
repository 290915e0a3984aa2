"""The one process that holds every stand-in."""

import logging
import threading

from . import admission, drivers, jobset, jobset_rules, kueue, pytorchjob, pytorchjob_rules
from .api import Api
from .trainer import Trainer


def serve(state, address, shared, image):
    """Run until killed. `state` holds the credentials, and the marks that the lab waits for."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    api = Api(state / "stand-ins.conf")
    trainer = Trainer(api, image, state / "trainer")
    webhooks = [
        *jobset_rules.WEBHOOKS,
        *pytorchjob_rules.WEBHOOKS,
        *trainer.webhooks(),
        *kueue.webhooks(trainer),
        *drivers.webhooks(shared / "buckets"),
    ]
    admission.serve(api, webhooks, address, state)
    for stand_in in (jobset, pytorchjob, trainer, kueue, drivers):
        stand_in.start(api)
    (state / "running/stand-ins").touch()
    threading.Event().wait()
