import os
import shlex
import sys

from trainctl.testing import Harness


class LocalHarness(Harness):
    def __init__(self, sandbox):
        super().__init__(sandbox, {"backend": "local"})

    def delay_leader(self, seconds):
        """The client is told that its interpreter is a script, which the agents then get."""
        python = self.sandbox.root / "slow-python"
        python.write_text(
            "#!/bin/bash\n"
            f'case " $* " in *" --node 0 "*) sleep {seconds};; esac\n'
            f'exec {shlex.quote(sys.executable)} "$@"\n'
        )
        python.chmod(0o755)
        site = self.sandbox.root / "site"
        site.mkdir()
        (site / "sitecustomize.py").write_text(f"import sys; sys.executable = {str(python)!r}\n")
        self.sandbox.env["PYTHONPATH"] = os.fspath(site)
