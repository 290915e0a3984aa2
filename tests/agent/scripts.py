"""Pieces of the jobs that tests give to real agents."""

UP = 'touch "$SHARED/up$TRAINCTL_ATTEMPT-$RANK"'
AWAIT_GO = 'until [ -e "$SHARED/go" ]; do sleep 0.1; done'
FIRST_ATTEMPT_WAITS = f'{UP}; if [ "$TRAINCTL_ATTEMPT" = 0 ]; then sleep 3600; fi'


def codes(*processes):
    return [process.wait(180) for process in processes]
