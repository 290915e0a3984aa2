# Docker with no container. As in the real one, the command is no descendant of the client and
# has only the variables that it is given, so it hears of the job's end only through `docker`,
# or with --interactive by the end of its input when the client is gone.
state=$1/docker-containers verb=$3
shift 3
mkdir -p "$state"
variables=("PATH=$PATH")
while [[ $1 == -* ]]; do
    case $1 in
        --interactive) interactive=1 ;;
        --name=*) name=${1#*=} ;;
        --entrypoint=*) program=${1#*=} ;;
        --signal=*) signal=${1#*=} ;;
        --env=*=*) variables+=("${1#*=}") ;;
        --env=*) variable=${1#*=} && variables+=("$variable=${!variable}") ;;
    esac
    shift
done
case $verb in
    run)
        if [[ $1 == *missing* ]]; then
            echo "docker: Error response from daemon: pull access denied for $1" >&2
            exit 125
        fi
        shift
        rm -f "$state/$name".{code,input}
        mkfifo "$state/$name.input"
        exec 3<>"$state/$name.input" 4<"$state/$name.input"
        [[ $interactive && -p /dev/stdin ]] || exec 3>&-
        setsid -f bash -c '"${@:2}" <&0 & echo $! >"$1"; wait $!; echo $? >"$1.code"; rm -f "$1"' \
            container "$state/$name" env -i "${variables[@]}" "$program" "$@" <&4 3>&- 4<&-
        trap : TERM
        until [[ -s $state/$name.code ]]; do sleep 0.2; done
        exit "$(<"$state/$name.code")"
        ;;
    exec) [[ -e $state/$1 ]] && exec env -i "${variables[@]}" "${@:2}" ;;
    kill | rm) [[ -e $state/$1 ]] && kill -s "${signal:-KILL}" "$(<"$state/$1")" ;;
esac
