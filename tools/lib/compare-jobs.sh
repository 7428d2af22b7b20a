# shellcheck shell=bash disable=SC2154 # Set by tools/compare.
# The jobs of tools/compare on one host. Each runs once for $side, and records its figures.

servers=() port=20000
# What a calibrating run has found, so that later ones last about as long as they should.
declare -A known_rates

# take_side base|shunt
take_side() {
	side=$1 launcher=()
	[[ $side == base ]] || launcher=("$BUILD_DIR/shunt" run)
	# Below the ephemeral ports, and never one that is still in TIME_WAIT.
	port=$((port < 32000 ? port + 1 : 20001))
}

calculate() {
	awk "BEGIN {printf \"%.12g\", $1}"
}

# record PATH FIGURE...: each figure is an expression.
record() {
	local index=0 figure
	for figure in "${@:2}"; do
		printf '%s\t%d\t%s\t%s\n' "$side" $((++index)) "$(calculate "$figure")" "$1"
	done >>"$scratch/rounds"
}

# expect PATTERN: sets $found to what the groups match in the client's output.
expect() {
	[[ $output =~ $1 ]] || die "no result in this output:"$'\n'"$output"
	found=("${BASH_REMATCH[@]:1}")
}

loopback_bytes() {
	[[ $(</proc/net/dev) =~ \ lo:\ *([0-9]+) ]] && echo "${BASH_REMATCH[1]}"
}

# path_of PAYLOAD: by the kernel's count during the client's run, headers included.
path_of() {
	local carried
	carried=$(($(loopback_bytes) - loopback_before))
	if ((carried * 10 < $1)); then
		echo shm
	elif ((carried < $1)); then
		echo 'partly kernel'
	else
		echo kernel
	fi
}

listening() {
	[[ $(ss -Htuln "sport = :$port") ]]
}

serve() {
	taskset -c "$server_cpu" "${launcher[@]}" "$@" &>"$scratch/server" &
	servers+=($!)
	await 10 listening || die "$1 did not start: $(<"$scratch/server")"
	((!${#launcher[@]})) || grep -qs libshunt "/proc/$!/maps" || die "$1 did not load Shunt"
}

stop_servers() {
	((${#servers[@]})) || return 0
	kill "${servers[@]}" 2>/dev/null || true
	wait "${servers[@]}" 2>/dev/null || true
	servers=()
}

# Sets $output. With --foreground, Ctrl-C reaches the command.
capture() {
	output=$(timeout --foreground -v 60 "$@" 2>&1 </dev/null) ||
		die "'$*' failed with status $?:"$'\n'"$output"
}

client() {
	loopback_before=$(loopback_bytes)
	capture taskset -c "$client_cpu" "${launcher[@]}" "$@"
}

# As shunt bench chooses them.
choose_cpus() {
	capture "$BUILD_DIR/shunt" bench --json -t connect -r 1 -T 1ms
	read -r client_cpu server_cpu < <(jq -r '"\(.client_cpu) \(.server_cpu)"' <<<"$output")
	((client_cpu != server_cpu)) || die "this needs two CPUs"
}

# bench TEST SIZE [FLAG...]: one round of shunt bench, for TCP unless the flags name a protocol.
bench() {
	local protocol=(-o tcp)
	[[ " $* " != *' -o '* ]] || protocol=()
	capture "$BUILD_DIR/shunt" bench --json -t "$1" -m "$2" "${protocol[@]}" -r 1 -T 150ms \
		-C "$client_cpu,$server_cpu" "${@:3}"
}

# record_bench FILTER: a figure from each result of shunt bench, with Shunt's path unless $path is set.
record_bench() {
	local figures
	mapfile -t figures < <(jq ".results[].$1" <<<"$output")
	[[ ${figures[*]} != *null* ]] || die "shunt bench gave no $1"
	record "${path:-$(jq -r '[.results[].shunt] | .[0].path as $path |
		if all(.fast_bytes == .bytes or .fast_bytes == 0) then $path else "partly kernel" end' \
		<<<"$output")}" "${figures[@]}"
}

# bench_beside_ring ARGUMENT...: again if the host moved the CPUs between the two sides.
bench_beside_ring() {
	local attempt
	for ((attempt = 0; attempt < 5; attempt++)); do
		bench "$@"
		! jq -e 'all(.results[]; .shunt.times_ring)' <<<"$output" >/dev/null || break
	done
}

# In these jobs one run has both sides.
floor_job() {
	[[ $side == shunt ]] || return 0
	bench_beside_ring latency 64
	record_bench shunt.median_ns
	side=base record_bench ring.median_ns
}

tail_job() {
	[[ $side == shunt ]] || return 0
	bench_beside_ring latency,polling 64 -o "$1" -T 400ms --profile latency
	record_bench shunt.p999_ns
	side=base record_bench ring.p999_ns
}

# visits_job TEST FIELD [FLAG...]: by design a connection's first bytes may take the kernel.
visits_job() {
	local path=''
	[[ $side == shunt ]] || return 0
	bench "$1" 64 -T 500ms "${@:3}"
	[[ $1 == first ]] || path=$(jq -r '.results[0].shunt.path' <<<"$output")
	record_bench "shunt.$2"
	side=base record_bench "kernel.$2"
}

# plain_sender_job tcp|udp|multicast
plain_sender_job() {
	local path=- members=null
	[[ $side == shunt ]] || return 0
	[[ $1 != multicast ]] || members=1
	bench plain 64 -o "${1/multicast/udp}" -T 60ms --profile latency
	output=$(jq ".results |= map(select(.members == $members) | .floor //= .kernel)" <<<"$output")
	record_bench shunt.median_ns
	side=base record_bench floor.median_ns
}

# feed_job TEST ROW FIELD
feed_job() {
	[[ $side == shunt ]] || return 0
	capture "$BUILD_DIR/shunt" bench --json -t "$1" -r 1 -T 150ms -C "$client_cpu,$server_cpu"
	output=$(jq ".results |= [.[$2]]" <<<"$output")
	record_bench "shunt.$3"
	side=base record_bench "kernel.$3"
}

# ucx_job latency|rate|bulk SIZE
ucx_job() {
	local -A tests=([latency]=stream_lat [rate]=stream_bw [bulk]=stream_bw)
	local -A counts=([latency]=200000 [rate]=2000000 [bulk]=10000)
	local -A fields=([latency]=median_ns [rate]=per_second [bulk]=bits_per_second)
	local figures
	if [[ $side == shunt ]]; then
		bench "$@"
		record_bench "shunt.${fields[$1]}"
		return
	fi
	local -x UCX_TLS=posix UCX_LOG_LEVEL=error
	serve ucx_perftest -p "$port" -c "$server_cpu"
	client ucx_perftest 127.0.0.1 -p "$port" -c "$client_cpu" -t "${tests[$1]}" -s "$2" \
		-n "${counts[$1]}" -w $((counts[$1] / 10)) -f -v
	# Iterations; latency: median, average, overall; bandwidth twice; messages a second twice.
	expect '([0-9]+(,[0-9.]+){7})'
	IFS=, read -ra figures <<<"${found[0]}"
	case $1 in
	latency) record - "${figures[1]} * 1000" ;;
	rate) record - "${figures[7]}" ;;
	bulk) record - "${figures[7]} * $2 * 8" ;;
	esac
}

# sockperf_at tcp|udp: sets $address.
sockperf_at() {
	address=(-i 127.0.0.1 -p "$port")
	[[ $1 == udp ]] || address+=(--tcp)
}

# Sets $exchanges. sockperf sizes its tables by --mps, whose default is below Shunt's rate.
ping_pong() {
	client sockperf ping-pong -m 64 -t 1 --mps "${pace:-5000000}" "$@"
	expect 'Total Run[^=]*=[^=]*=[^=]*SentMessages=[0-9]+; ReceivedMessages=([0-9]+)'
	exchanges=${found[0]}
	expect 'percentile 99.000 = *([0-9.]+).*percentile 50.000 = *([0-9.]+)'
}

sockperf_latency_job() {
	sockperf_at "$1"
	serve sockperf server "${address[@]}"
	ping_pong "${address[@]}"
	record "$(path_of $((exchanges * 128)))" "${found[1]} * 1000" "${found[0]} * 1000"
}

# Until the server has taken each connection, the next could overflow its short backlog.
hold_idle_connections() {
	local count fd
	for ((count = 1; count <= 1000; count++)); do
		# shellcheck disable=SC2034 # It only has to stay open.
		exec {fd}<>"/dev/tcp/127.0.0.1/$port"
		((count % 8)) || until [[ $(ss -Htln "sport = :$port") == LISTEN*( )\ 0\ * ]]; do :; done
	done
	: >"$scratch/held"
	exec sleep 120
}

# Both sides run Shunt. The server's set also has its listener, which only the kernel can watch.
sockperf_epoll_job() {
	local letter=${1:0:1}
	launcher=("$BUILD_DIR/shunt" run)
	if [[ $side != shunt ]]; then
		sockperf_at "$1"
		serve sockperf server "${address[@]}"
		ping_pong "${address[@]}"
		record "$(path_of $((exchanges * 128)))" "${found[1]} * 1000"
		return
	fi
	echo "${letter^}:127.0.0.1:$port" >"$scratch/client-feed"
	echo "T:127.0.0.1:$port" | sort -u - "$scratch/client-feed" >"$scratch/server-feed"
	serve sockperf server -f "$scratch/server-feed" -F epoll
	rm -f "$scratch/held"
	hold_idle_connections &
	servers+=($!)
	await 30 test -e "$scratch/held" || die "could not open the idle connections"
	ping_pong -f "$scratch/client-feed" -F epoll
	record "$(path_of $((exchanges * 128)))" "${found[1]} * 1000"
}

# The client's rate, less the share that the server says it never got.
sockperf_rate_job() {
	local sent seconds
	sockperf_at "$1"
	serve sockperf server "${address[@]}"
	client sockperf throughput -m 64 -t 1 "${address[@]}"
	expect 'Total of ([0-9]+) messages sent in ([0-9.]+) sec'
	sent=${found[0]} seconds=${found[1]}
	kill -INT "${servers[0]}"
	wait "${servers[0]}" || true
	servers=() output=$(<"$scratch/server")
	expect 'Total ([0-9]+) messages received'
	record "$(path_of $((sent * 64)))" "$((found[0] < sent ? found[0] : sent)) / $seconds"
}

iperf3_job() {
	serve iperf3 --server --bind 127.0.0.1 --port "$port"
	client iperf3 --client 127.0.0.1 --port "$port" --time 1 --json
	expect '"sum_received":[^}]*"bytes":[[:space:]]*([0-9]+)[^}]*"bits_per_second":[[:space:]]*([0-9.e+]+)'
	record "$(path_of "${found[0]}")" "${found[1]}"
}

serve_redis() {
	serve redis-server --bind 127.0.0.1 --port "$port" --save '' --dir "$scratch"
}

# redis_gets CLIENTS [FLAG...]: about 0.4 s of them, and enough that each connection's first few,
# which go through the kernel, hardly count. Sets $requests, and $found to their rate.
redis_gets() {
	local key="$name $side" run=(redis-benchmark -h 127.0.0.1 -p "$port" -t get --csv -c "$@")
	if [[ -z ${known_rates[$key]:-} ]]; then
		client "${run[@]}" -n 5000
		expect '"GET","([0-9]+)'
		known_rates[$key]=${found[0]}
	fi
	requests=$((known_rates[$key] * 2 / 5))
	requests=$((requests > 500 * $1 ? requests : 500 * $1))
	client "${run[@]}" -n "$requests"
	expect '"GET","([0-9]+)'
	known_rates[$key]=${found[0]}
}

# A GET and its empty answer take 41 bytes.
redis_job() {
	serve_redis
	redis_gets "$1"
	record "$(path_of $((requests * 41)))" "${found[0]}"
}

one_request_job() {
	serve_redis
	redis_gets 8 -k 0
	record - "${found[0]}"
}

# plain_peer_job client|server: the end that never runs Shunt.
plain_peer_job() {
	local own=("${launcher[@]}")
	[[ $1 == client ]] || launcher=()
	serve_redis
	launcher=("${own[@]}")
	[[ $1 == server ]] || launcher=()
	redis_gets 50
	record - "${found[0]}"
}

nginx_job() {
	local kind
	# As root, nginx gives its worker another user.
	chmod 755 "$scratch"
	printf '%1024s' '' | install -m 644 /dev/stdin "$scratch/page"
	{
		echo 'daemon off; worker_processes 1; pid nginx.pid; events {}'
		echo "http { access_log off; keepalive_requests 100000000;"
		for kind in client_body proxy fastcgi uwsgi scgi; do
			echo "${kind}_temp_path temporary;"
		done
		echo "server { listen 127.0.0.1:$port; root .; } }"
	} >"$scratch/nginx.conf"
	serve nginx -p "$scratch" -c nginx.conf -e stderr
	client wrk -t 1 -c 50 -d 1s "http://127.0.0.1:$port/page"
	[[ $output != *@(Non-2xx|Socket errors)* ]] || die "wrk met errors:"$'\n'"$output"
	expect '([0-9]+) requests in.*Requests/sec: *([0-9.]+)'
	record "$(path_of $((found[0] * 1024)))" "${found[1]}"
}

# record_blocks COUNT: by dd's own clock, which leaves out its start.
record_blocks() {
	expect 'copied, ([0-9.e-]+) s'
	record - "$1 / ${found[0]}"
}

files_job() {
	[[ -e $scratch/blocks ]] || head -c $((64 * 100000)) /dev/zero >"$scratch/blocks"
	client dd if="$scratch/blocks" of="$scratch/blocks" conv=notrunc bs=64
	record_blocks 100000
}

# On one CPU, where the calls' own cost decides and not the waking of the other end.
pipes_job() {
	client sh -c 'dd if=/dev/zero bs=64 count=100000 status=none | dd of=/dev/null bs=64'
	record_blocks 100000
}

# run_crowd PAIRS CPUS: sets $total to all pairs' round trips a second, $tail to the worst pair's
# 99th percentile, and $exchanges.
run_crowd() {
	local cpus=$client_cpu pair clients=()
	(($2 == 1)) || cpus+=,$server_cpu
	local server_cpu=$cpus
	total=0 tail=0 exchanges=0 loopback_before=$(loopback_bytes)
	for ((pair = 0; pair < $1; pair++)); do
		take_side "$side"
		sockperf_at tcp
		serve sockperf server "${address[@]}"
		echo "${address[*]}" >"$scratch/address$pair"
	done
	for ((pair = 0; pair < $1; pair++)); do
		read -ra address <"$scratch/address$pair"
		timeout --foreground 60 taskset -c "$cpus" "${launcher[@]}" sockperf ping-pong -m 64 -t 1 \
			--mps $((5000000 / ($1 > 1 ? 2 : 1))) "${address[@]}" &>"$scratch/client$pair" &
		clients+=($!)
	done
	wait "${clients[@]}" || true
	for ((pair = 0; pair < $1; pair++)); do
		output=$(<"$scratch/client$pair")
		expect 'Total Run. RunTime=([0-9.]+)[^=]*=[^=]*SentMessages=[0-9]+; ReceivedMessages=([0-9]+)'
		total+=" + ${found[1]} / ${found[0]}" exchanges=$((exchanges + found[1]))
		expect 'percentile 99.000 = *([0-9.]+)'
		tail=$(calculate "(${found[0]} * 1000 > $tail ? ${found[0]} * 1000 : $tail)")
	done
}

crowd_job() {
	run_crowd "$@"
	record "$(path_of $((exchanges * 128)))" "$total"
}

crowd_tail_job() {
	SHUNT_PROFILE=latency run_crowd 2 2
	record "$(path_of $((exchanges * 128)))" "$tail"
}

server_cpu_time() {
	awk '{total += $1} END {printf "%.0f", total}' "/proc/${servers[0]}"/task/*/schedstat
}

# Only the server counts, since sockperf's client spins between messages to keep its pace.
light_load_job() {
	local before
	sockperf_at tcp
	serve sockperf server "${address[@]}"
	before=$(server_cpu_time)
	pace=1000 ping_pong "${address[@]}"
	record "$(path_of $((exchanges * 128)))" "($(server_cpu_time) - $before) / $exchanges"
}

start_up_job() {
	local preload='' seconds
	[[ $side == base ]] || preload=$BUILD_DIR/libshunt.so
	capture taskset -c "$client_cpu" hyperfine --shell=none --warmup 10 --runs 100 \
		--export-json "$scratch/times" "env LD_PRELOAD=${preload@Q} true"
	seconds=$(jq '.results[0].median' "$scratch/times")
	capture env LD_PRELOAD="$preload" cat /proc/self/smaps_rollup /proc/self/maps
	[[ $output == *${preload##*/}* ]] || die "cat did not load Shunt:"$'\n'"$output"
	expect 'Rss: *([0-9]+) kB'
	record - "$seconds * 1e9" "${found[0]} * 1024"
}
