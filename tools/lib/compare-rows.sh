# shellcheck shell=bash disable=SC2034 # Read by tools/compare.
# What tools/compare measures, and the targets.

row_names=()
declare -A row_jobs row_repeats row_lines

# row NAME REPEATS JOB...: a job with short runs repeats each round, which steadies a close ratio.
row() {
	row_names+=("$1")
	row_repeats[$1]=$2 row_jobs[$1]=${*:3} row_lines[$1]=
}

# line TITLE UNIT BASE RULE TARGET: one for each figure that the last row's job records.
#   gain    Shunt is at least so many times as fast as the base
#   cost    it takes at most so many times as long
#   extra   it takes at most so much more
line() {
	local IFS=$'\t'
	row_lines[${row_names[-1]}]+="$*"$'\n'
}

host_rows() {
	local protocol
	row floor 3 floor_job
	line 'shunt bench, 64 B one way' ns 'bare ring' cost 1.1
	for protocol in tcp udp; do
		row $protocol-tail 2 tail_job $protocol
		line "shunt bench ${protocol^^}, 99.9%" ns 'bare ring' cost 2
		line "shunt bench ${protocol^^}, polling, 99.9%" ns 'bare ring' cost 2
	done
	# Both sides depend on where a host has put the CPUs, and they run at different moments.
	row ucx-latency 5 ucx_job latency 64
	line 'shunt bench, 64 B one way' ns UCX gain 2
	for protocol in tcp udp; do
		row $protocol-latency 1 sockperf_latency_job $protocol
		line "sockperf ${protocol^^}, 64 B one way, median" ns kernel gain 50
		line "sockperf ${protocol^^}, 64 B one way, 99%" ns kernel gain 20
	done
	for protocol in tcp udp; do
		row $protocol-epoll 2 sockperf_epoll_job $protocol
		line "sockperf ${protocol^^}, epoll, 1,000 idle" ns blocking cost 1.5
	done
	for protocol in tcp udp; do
		row $protocol-rate 1 sockperf_rate_job $protocol
		line "sockperf ${protocol^^}, 64 B messages" /s kernel gain 30
	done
	row ucx-rate 2 ucx_job rate 64
	line 'shunt bench, 64 B messages' /s UCX gain 1
	row multicast 3 feed_job multicast 0 median_ns
	line 'Multicast, 64 B to a member' ns kernel gain 10
	row fanout 3 feed_job fanout 0 per_second
	line 'Multicast with no mirror, 64 B' /s kernel gain 20
	row video 3 feed_job video 0 bits_per_second
	line 'UDP in 1080p frames' bit/s kernel gain 5
	row segments 3 feed_job video 1 bits_per_second
	line 'UDP in 1080p frames, segmented' bit/s kernel gain 2
	row iperf3 1 iperf3_job
	line 'iperf3, one stream' bit/s kernel gain 4
	row ucx-bulk 2 ucx_job bulk 131072
	line 'shunt bench, 128 KiB messages' bit/s UCX gain 1
	row redis-1 2 redis_job 1
	line 'Redis GET, 1 client' /s kernel gain 15
	row redis-50 2 redis_job 50
	line 'Redis GET, 50 clients' /s kernel gain 9
	row nginx 1 nginx_job
	line 'nginx and wrk, keep-alive' /s kernel gain 2.5
	row one-request 3 one_request_job
	line 'Redis, one request a connection' /s kernel gain 0.97
	row session 3 visits_job session per_second
	line 'Ten round trips a connection' /s kernel gain 1.5
	row opening 1 visits_job opening median_ns
	line 'Slowest of the first 20 messages' ns kernel cost 1.5
	row first 2 visits_job first median_ns --profile latency
	line 'First message, latency profile' ns kernel gain 5
	for protocol in tcp udp multicast; do
		row plain-$protocol 2 plain_sender_job $protocol
		line "Plain $protocol sender, blocking" ns 'own spin' cost 1.15
		line "Plain $protocol sender, epoll" ns 'own spin' cost 1.15
		line "Plain $protocol sender, own spin" ns 'own spin' cost 1.05
	done
	row plain-client 3 plain_peer_job client
	line 'Redis, plain client' /s kernel gain 0.97
	row plain-server 3 plain_peer_job server
	line 'Redis, plain server' /s kernel gain 0.97
	row files 5 files_job
	line 'dd, 64 B blocks, file to file' /s kernel gain 0.95
	row pipes 5 pipes_job
	line 'dd, 64 B blocks through a pipe' /s kernel gain 0.95
	row one-core 1 crowd_job 1 1
	line 'sockperf, both ends on one core' /s kernel gain 1
	row crowd 1 crowd_job 8 2
	line 'sockperf, 8 pairs on 2 cores' /s kernel gain 1
	row crowded 1 crowd_tail_job
	line 'Latency profile, 4 on 2 cores, 99%' ns kernel cost 2
	row light-load 1 light_load_job
	line "Server's CPU a message, at 1,000/s" ns kernel cost 1.5
	row start-up 3 start_up_job
	line 'Start-up with no socket, time' ns kernel extra 500000
	line 'Start-up with no socket, memory' B kernel extra 1048576
}

lab_rows() {
	row rc-latency 1 perftest_job latency 64 ib_write_lat
	line 'RC, 64 B one way' ns ib_write_lat cost -
	row rc-rate 1 perftest_job rate 64 ib_write_bw
	line 'RC, 64 B messages' /s ib_write_bw gain -
	row rc-bulk 1 perftest_job bulk 65536 ib_write_bw
	line 'RC, 64 KiB messages' /s ib_write_bw gain -
}
