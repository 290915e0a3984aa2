#!/bin/bash
# RxDM never ends by itself.
trap 'exit 0' TERM
echo "rxdm $*"
[ -z "${HEALTH_CHECK_LOG_FILE:-}" ] || echo ready >"$HEALTH_CHECK_LOG_FILE"
sleep infinity &
wait
