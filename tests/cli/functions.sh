# shellcheck shell=bash
# What every script of the command tests starts with. The case's watchdog bounds each wait.
set -e -o pipefail
# The youngest first, so that no client fails its case for a server that has gone.
trap '{ kill -KILL $(jobs -p | tac) && wait; } 2>/dev/null || true' EXIT

# await COMMAND...: repeats it until it succeeds.
await() {
	until "$@" >/dev/null 2>&1; do
		sleep 0.02
	done
}

# Prints the settings in force without the comments that say where each came from.
values() {
	shunt config show "$@" | sed '/^#/d; s/ *# [^"]*$//'
}

# value NAME [FLAG...]: prints one of them, with its source.
value() {
	shunt config show "${@:2}" | sed -n "s/^ *$1 = \(.*\); *#/\1/p"
}

# query PID FILTER: applies a jq filter to what shunt stat says of one process.
query() {
	shunt stat --json "$1" | jq -c -r ".processes[0] | $2"
}

# connection PID FILTER: the same, for each of its connected sockets.
connection() {
	query "$1" ".sockets[] | select(.peer) | $2"
}

# sockets PID FILTER: the same, for each of its sockets but the listeners.
sockets() {
	query "$1" ".sockets[] | select(.reason != \"listening\") | $2"
}

# shows PID CONDITION: whether one of those meets a jq condition.
shows() {
	[[ $(sockets "$1" "select($2) | true") ]]
}

# await_reason PID NAME
await_reason() {
	await shows "$1" ".reason == \"$2\""
}

# await_fast PID: until data has come or gone by a fast path, and the socket says that it is on it.
await_fast() {
	await shows "$1" '.path != "kernel" and .rx_bytes[.path] + .tx_bytes[.path] > 0'
}

# stop PID...: ends jobs.
stop() {
	{ kill -KILL "$@" && wait "$@"; } 2>/dev/null || true
}

# namespace: starts a process that holds a new network namespace, and sets $namespace to its id.
namespace() {
	unshare --net sleep 600 &
	namespace=$!
	await grep -x sleep "/proc/$namespace/comm"
}

# neighbour: the same, with 198.51.100.2 on `far`. Here `near` has 198.51.100.1.
# They are a veth pair, unless the case has made them itself in the function `wire`.
neighbour() {
	namespace
	if declare -F wire >/dev/null; then
		wire
	else
		ip link add near type veth peer name far netns "$namespace"
	fi
	ip address add 198.51.100.1/24 dev near
	ip link set near up
	nsenter -n -t "$namespace" sh -ec 'ip address add 198.51.100.2/24 dev far; ip link set far up'
	# shellcheck disable=SC2034 # The scripts use it.
	there="nsenter -n -t $namespace"
}

# on_terminal COMMAND_LINE
on_terminal() {
	TERM=xterm script --quiet --return --command "$1" /dev/null
}

# serve [FLAG...]: starts an echo server for one connection on port 7000, and sets $server.
serve() {
	shunt run "$@" talker listen 7000 accept echo &
	# shellcheck disable=SC2034 # The scripts use it.
	server=$!
}

# talk [FLAG...] -- STEP...: runs its client.
talk() {
	local flags=()
	while [[ $1 != -- ]]; do
		flags+=("$1")
		shift
	done
	${replace:+exec} shunt run "${flags[@]}" talker connect 127.0.0.1 7000 "${@:2}"
}

# hold [FLAG...] -- STEP...: the same, but it stays alive after its steps. Sets $client.
hold() {
	rm -f held
	replace=yes talk "$@" touch held await never &
	client=$!
	until [[ -e held ]]; do
		kill -0 "$client"
		sleep 0.02
	done
}
