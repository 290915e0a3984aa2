# srun as if it had pyxis and HyperPod's plugin: their flags are taken and have no effect.
lab=$2 kept=()
shift 2
for word; do
    case $word in
        --container-* | --no-container-* | --auto-resume*) ;;
        *) kept+=("$word") ;;
    esac
done
exec "$lab/srun" "${kept[@]}"
