# shellcheck shell=bash disable=SC2154 # See ../side and ../helpers.sh.

job ab_feed lab defaults any_path
job zeromq lab defaults plain_peers few_in_lab
job quickfix lab defaults plain_peers slow

ab_feed=$BUILD_DIR/tests/ab_feed
ab_lines=(239.1.1.1 239.1.2.1 5020)

# start_handler NAME epoll|select: under Shunt, unless the name is plain.
start_handler() {
	local prefix=("${launch[@]}")
	[[ $1 != plain ]] || prefix=()
	[[ $1 != plain || $path != rdma ]] || prefix=(ip netns exec plain)
	"${prefix[@]}" "$ab_feed" "$2" "${ab_lines[@]}" &>"$1.log" &
	echo $! >"$1.pid"
	servers+=($!)
}

# handler_says NAME REGEX
handler_says() {
	[[ -e $1.log && $(<"$1.log") =~ $2 ]]
}

# await_messages NAME COUNT
await_messages() {
	eventually handler_says "$1" "read $2"$'(\n|$)'
}

ab_feed_confine() {
	add_multicast_link
}

# In the lab the plain handler has an interface of its own, which the guest's firewall leaves alone.
add_plain_namespace() {
	[[ $path == rdma ]] || return 0
	ab_feed_undo
	ip netns add plain
	ip link add side0 link eth0 netns plain type macvlan
	ip -n plain -batch - <<-END
		address add 192.0.2.200/24 dev side0
		link set side0 up
		route add 224.0.0.0/4 dev side0
	END
}

ab_feed_undo() {
	[[ $role == server && $path == rdma ]] || return 0
	allow_kernel_copies
	[[ ! -e /run/netns/plain ]] || ip netns delete plain
}

ab_feed_serve() {
	local name
	allow_groups
	add_plain_namespace
	start_handler first epoll
	start_handler second select
	start_handler plain epoll
	start_handler killed epoll
	for name in first second plain killed; do
		eventually handler_says $name ready
	done
}

ab_feed_drive() {
	local publisher
	allow_groups
	"${launch[@]}" "$ab_feed" publish "${ab_lines[@]}" "$(sized 1000 50)" &>publisher.log &
	publisher=$! servers+=("$publisher")
	until [[ -e $shared/feed.enough || -e $shared/server.ended ]]; do
		expect_servers_alive
		pause 0.1
	done
	kill $publisher
	wait $publisher
	expect_in publisher.log 'last=([0-9]+) bytes=([0-9]+)'
	echo "${BASH_REMATCH[1]}" >"$shared/feed_last"
	moved "${BASH_REMATCH[2]}"
	[[ $path != rdma ]] || expect_roce_packets 600
}

# Each step waits for messages rather than for a time, so a slow machine only takes longer.
ab_feed_meanwhile() {
	[[ ! -e $shared/feed.enough ]] || return 0
	ab_step=$(sized 1000 150)
	[[ $path != rdma ]] || eventually has_read_from_rdma killed 1
	await_messages killed "$ab_step"
	unset 'servers[-1]'
	{ kill -KILL "$(<killed.pid)" && wait "$(<killed.pid)"; } 2>/dev/null || (($? == 137))
	start_handler late select
	await_messages late $((2 * ab_step))
	[[ $path != rdma ]] || withhold_kernel_copies first second late
	: >"$shared/feed.enough"
}

# withhold_kernel_copies NAME...: a handler fails at a gap, so only RDMA can get it past this.
withhold_kernel_copies() {
	local name
	for name; do
		eventually has_outlasted_join "$name"
	done
	drop_kernel_copies 239.1.0.0/16 0
	for name; do
		expect_in "$name.log" 'read ([0-9]+)$'
		await_messages "$name" $((BASH_REMATCH[1] + ab_step))
	done
	# Two lines for each handler's wait, at 600 bytes a message, less what was under way.
	expect_dropped_copies $((ab_step * 600 * 2 * $# / 2))
	allow_kernel_copies
}

# has_read_from_rdma NAME BYTES
has_read_from_rdma() {
	"${launch[0]}" stat --json "$(<"$1.pid")" >"$1-stat.log"
	expect_in "$1-stat.log" '"totals":[^}]*"rx_bytes":[^}]*"rdma":([0-9]+)'
	((BASH_REMATCH[1] >= $2))
}

# has_outlasted_join NAME: the kernel brings the feed during a join, which takes seconds in the lab.
# This is true once RDMA has brought two thirds of it, at 600 bytes a message on each line.
has_outlasted_join() {
	expect_in "$1.log" 'read ([0-9]+)$'
	has_read_from_rdma "$1" $((BASH_REMATCH[1] * 800))
}

ab_feed_verify() {
	local last name start fast
	local -A counts
	last=$(<"$shared/feed_last")
	for name in first second plain late; do
		start=0
		[[ $name != late ]] || start='[1-9][0-9]*'
		eventually handler_says $name A=
		expect_in $name.log "A=($start)-$last B=($start)-$last\$"
		counts[$name]=$((2 * (last + 1) - BASH_REMATCH[1] - BASH_REMATCH[2]))
	done
	[[ $path != rdma ]] || return 0
	# Only line A reports its progress.
	fast=$((counts[first] + counts[second] + counts[late] + ab_step))
	prove_group_reads $fast "${counts[plain]}" $((2 * ab_step))
}

zeromq_serve() {
	serve 5557 /usr/bin/python3 "$programs/pubsub.py" publish "tcp://$host:5556" "$(sized 3000 300)"
}

zeromq_drive() {
	run /usr/bin/python3 "$programs/pubsub.py" subscribe "tcp://$host:5556" "$(sized 3000 300)" >bytes
	moved "$(<bytes)"
}

quickfix_build() {
	c++ -std=c++14 -o "$shared/fix" "$top/tests/apps/programs/fix.cc" -lquickfix -pthread
}

# fix_settings acceptor|initiator SENDER TARGET
fix_settings() {
	cat >fix.cfg <<-END
		[SESSION]
		ConnectionType=$1
		BeginString=FIX.4.2
		SenderCompID=$2
		TargetCompID=$3
		StartTime=00:00:00
		EndTime=00:00:00
		HeartBtInt=30
		UseDataDictionary=N
		SocketAcceptPort=9878
		SocketConnectHost=$host
		SocketConnectPort=9878
	END
}

quickfix_serve() {
	fix_settings acceptor EXCHANGE TRADER
	serve 9878 "$shared/fix" exchange fix.cfg
}

quickfix_drive() {
	fix_settings initiator TRADER EXCHANGE
	run "$shared/fix" trader fix.cfg "$(sized 20000 4000)" >bytes
	moved "$(<bytes)"
}
