# Supervises one task, so that it outlives the agent and its exit code is kept. It starts far more
# cheaply than Python would. The task's arguments only ever pass through as "$@".
#
# Arguments: the folder, then the command. On entry, standard input is a FIFO that the agent
# watches, standard output is the task's output file, and standard error is its status file.
exec 3>&2 4<&0 </dev/null 2>/dev/null
trap : HUP INT TERM
unset GANGD_WRAPPER

refuse() {
    echo "error $1" >&3
    echo "account $LOGNAME" >&3
    exit
}

cd "$1" || refuse "no such folder"
shift
case $1 in
*/*)
    [ -e "$1" ] || refuse "no such command"
    [ -f "$1" ] && [ -x "$1" ] || refuse "not executable"
    ;;
*) command -v -- "$1" >/dev/null || refuse "no such command" ;;
esac

# Through a pipe, because `> /dev/stderr` in a task would truncate a file.
{
    trap : HUP INT TERM
    (
        echo started >&3
        exec "$@" 2>&1 3>&- 4>&-
    )
    echo "exit $?" >&3
    echo >&4
} | {
    trap '' HUP INT TERM
    # Unlike cat, it reads on when the disk is full, so that the task gets no SIGPIPE.
    LC_ALL=C exec /usr/bin/tee /dev/null
}

# This process is a subreaper, so whatever the task left behind is now its child.
children=unknown
read -r children <"/proc/$$/task/$$/children"
if [ -z "$children" ]; then
    echo clean >&3
    exit
fi
exec 4>&-
while :; do kill -STOP $$; done
