# shellcheck shell=bash
# For the cases of remedies.cc. Every program's log goes to the file `log`.
export SHUNT_LOG_LEVEL=info
exec 2>>log
pids=()

# A case that changes its host defines this again.
tidy() {
	true
}
trap 'set +e; stop_watched; stop $(jobs -p); tidy' EXIT

# start COMMAND...: runs it in the background, as one of those that are watched.
start() {
	"$@" &
	pids+=($!)
}

# Ends those, the youngest first, so that no client sees its server go.
stop_watched() {
	while ((${#pids[@]})); do
		stop "${pids[-1]}"
		unset 'pids[-1]'
	done
}

restart() {
	stop_watched
	: >log
}

# pair PREFIX [CLIENT_PREFIX [STEP...]]: a busy connection on this host. A prefix is a command line.
pair() {
	restart
	# shellcheck disable=SC2086
	start $1 talker listen 7000 accept echo
	# shellcheck disable=SC2086
	start ${2:-$1} talker connect "${host:-127.0.0.1}" 7000 "${@:3}" chatter never
}

# dial PORT PREFIX...: the same to a server on the lab's other host.
dial() {
	restart
	start "${@:2}" talker connect 192.0.2.2 "$1" chatter never
}

# masked FILE COMMAND...: becomes the command, for which the file or folder is empty.
masked() {
	local empty=/dev/null
	[[ ! -d $1 ]] || empty=$(mktemp -d)
	# shellcheck disable=SC2016
	exec unshare --mount sh -c 'mount --bind "$1" "$2" && shift 2 && exec "$@"' sh "$empty" "$@"
}

# library NAME: prints the file that the loader would take.
library() {
	realpath "$(/sbin/ldconfig -p | awk -v name="$1" '$1 == name && !found++ {print $NF}')"
}

# gives REASON: whether a watched process has that reason now, or has logged it.
gives() {
	grep -q "on the kernel: $1 " log || shunt stat --json "${pids[@]}" |
		jq -e --arg reason "$1" 'any(.processes[].sockets[]; .reason == $reason)' >/dev/null
}

# all_fast PID COUNT: whether that many of its sockets are on RDMA.
all_fast() {
	[[ $(sockets "$1" .path | grep -c rdma) == "$2" ]]
}
