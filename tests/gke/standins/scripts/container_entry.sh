#!/bin/bash
# The installer of both plugins. Each script leaves variables by which a test knows that it ran.
set -e
[ "$*" = "install --install-nccl" ]
mkdir -p /var/lib/gib/{lib64,scripts} /var/lib/tcpxo/lib64
echo 'export NCCL_NET=gIB NCCL_P2P_NET_CHUNKSIZE=131072' >/var/lib/gib/scripts/set_nccl_env.sh
cat >/var/lib/tcpxo/lib64/nccl-env-profile.sh <<'PROFILE'
: "${NCCL_LIB_DIR:?}"
export NCCL_PROTO=Simple,LL128 NCCL_P2P_NET_CHUNKSIZE=524288
PROFILE
