# srun as if it had pyxis and HyperPod's plugin. Their flags have no effect, but as with pyxis, a
# pull is reported, and a mount whose source is missing is refused.
lab=$2 kept=()
shift 2
for word; do
    case $word in
        --container-image=[!/]*) echo "0: pyxis: imported docker image: ${word#*=}" ;;
        --container-mounts=*)
            IFS=, read -ra mounts <<<"${word#*=}"
            for mount in "${mounts[@]}"; do
                if [[ ! -e ${mount%%:*} ]]; then
                    echo "slurmstepd: error: pyxis: failed to mount: ${mount%%:*}" >&2
                    exit 1
                fi
            done
            ;;
        --container-* | --no-container-* | --auto-resume*) ;;
        *) kept+=("$word") ;;
    esac
done
exec "$lab/srun" "${kept[@]}"
