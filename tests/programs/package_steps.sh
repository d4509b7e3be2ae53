# Shell functions for the steps that test the installed service.

# as USER COMMAND...: runs it in that user's home, with their groups.
as() (
    # The trace would mix with what the command itself prints on stderr.
    { set +x; } 2>/dev/null
    user=$1
    shift
    exec env -C "/home/$user" setpriv --reuid "$user" --regid "$user" --init-groups "$@"
)

# await COMMAND...: repeats it until it succeeds.
await() (
    set +x
    deadline=$(($(date +%s) + 120))
    until "$@"; do
        [ "$(date +%s)" -lt $deadline ] || { echo "gave up waiting for: $*" >&2; return 1; }
        sleep 0.3
    done
)

# prints TEXT COMMAND...: whether its output has the text.
prints() {
    text=$1
    shift
    "$@" 2>&1 | grep -q -- "$text"
}

main_pid() { systemctl show --property MainPID --value "$1"; }

watcher() { pgrep --uid tracyd-watcher; }

# crash_unit NAME MODE OPTIONS...: runs the crashing program as alice's unit, until it is stored.
crash_unit() {
    unit=$1 mode=$2
    shift 2
    systemd-run --quiet --unit "$unit" --uid alice "$@" /home/alice/crash "$mode" 3 0.01
    await prints "TRACYD_UNIT=$unit.service" journalctl --unit tracyd --output export
}
