"""Takes the agent's place in what `trainctl render` prints, and fails the job."""

import json
import sys
import time

MESSAGE = "this manifest is for reading: `trainctl render` leaves out the agent, code and secrets"

if __name__ == "__main__":
    node = int(sys.argv[sys.argv.index("--node") + 1])
    failure = {"kind": "unknown", "message": MESSAGE, "advice": "Submit it with `trainctl run`."}
    verdict = {"type": "verdict", "time": time.time(), "node": node, "state": "failed"}
    stamp = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime())
    with open(sys.argv[sys.argv.index("--verdict-file") + 1], "w") as file:
        print(stamp, "[event]", json.dumps({**verdict, "failure": failure}), file=file)
    print(f"trainctl: {MESSAGE}. {failure['advice']}", file=sys.stderr)
    sys.exit(125)
