# shellcheck shell=bash disable=SC2154 # See ../side and ../helpers.sh.

job udp_sockperf lab slow_in_lab
job udp_iperf3 lab slow_in_lab
job udp_ffmpeg lab slow_in_lab
job udp_feed lab plain_peers slow_in_lab
if [[ $path == rdma ]]; then
	job udp_multicast_sockperf lab slow_in_lab
	job udp_multicast_feed lab any_path slow_in_lab
	job udp_lossy_feed lab any_path slow_in_lab
fi

group=239.192.0.1
feed=$BUILD_DIR/tests/feed

# use_rdma_for_group [SETTING]
use_rdma_for_group() {
	echo "rules = ({ address = \"$group\"; path = \"rdma\"; ${1:-} });" >shunt.conf
	export SHUNT_CONFIG=$dir/shunt.conf
}

# UDP cannot be slowed down without loss, so a paced stream has to outlast its upgrade severalfold.
stream_seconds() {
	local seconds
	seconds=$((2 * $(load_seconds)))
	sized 1 $((seconds < 25 ? seconds : 25))
}

# ping_pong ADDRESS
ping_pong() {
	run sockperf ping-pong -i "$1" -p 5001 -m 1316 -t "$(stream_seconds)" --data-integrity \
		--mps "$(sized 1000000 10000)" &>sockperf.log
	expect_not_in sockperf.log 'ERROR.*'
	expect_in sockperf.log 'dropped messages = 0; # duplicated messages = 0; # out-of-order messages = 0'
	expect_in sockperf.log 'Total Run[^=]*=[^=]*=[^=]*SentMessages=[0-9]+; ReceivedMessages=([0-9]+)'
	moved $((BASH_REMATCH[1] * 2 * 1316))
}

udp_sockperf_serve() {
	serve 5001 sockperf server -i "$host" -p 5001
}

udp_sockperf_drive() {
	ping_pong "$host"
}

udp_multicast_sockperf_serve() {
	use_rdma_for_group 'mirror = false;'
	serve 5001 sockperf server -i $group -p 5001
	eventually grep -q 'to block on socket' 5001.log
}

udp_multicast_sockperf_drive() {
	use_rdma_for_group 'mirror = false;'
	ping_pong $group
}

udp_iperf3_serve() {
	serve 5201 iperf3 --server
}

# The buffer holds what comes while a busy machine keeps the server waiting.
udp_iperf3_drive() {
	run iperf3 --client "$host" --udp --length 1472 --bitrate "$(sized 10M 500K)" --window 200K \
		--time "$(sized 1 $((2 * $(stream_seconds))))" --json >iperf3.log
	expect_not_in iperf3.log '"error":.*'
	expect_in iperf3.log '"out_of_order":[[:space:]]*0,'
	expect_in iperf3.log \
		'"sum_received":[^}]*"bytes":[[:space:]]*([0-9]+)[^}]*"lost_packets":[[:space:]]*0,'
	moved "${BASH_REMATCH[1]}"
}

video_frames=200

# receive_mpegts URL: its port is 5004.
receive_mpegts() {
	"${launch[@]}" ffmpeg -nostdin -loglevel warning -f mpegts -i "$1" \
		-frames:v $video_frames -c copy -f framemd5 received.md5 &>receiver.log &
	receiver=$!
	eventually listening 5004
}

# send_mpegts ADDRESS:PORT
# A frame ends where the next begins, so the sender goes on a little longer.
send_mpegts() {
	run_seconds=300 run ffmpeg -nostdin -loglevel warning -readrate "$(sized 2 0.25)" -f lavfi \
		-i testsrc2=size=160x120:rate=25 -frames:v $((video_frames + 10)) -map 0 -c mpeg2video -q 2 \
		-f tee "[f=mpegts]udp://$1?pkt_size=1316|[f=framemd5]sent.md5" &>sender.log
	moved "$(awk -F, '!/^#/ { sum += $5 } END { print sum }' sent.md5)"
	cp sent.md5 "$shared"
}

# frame_checksums FILE
frame_checksums() {
	awk -F, -v count=$video_frames '!/^#/ && count-- > 0 { print $5, $6 }' "$1"
}

has_ended() {
	! kill -0 "$1" 2>/dev/null
}

expect_same_frames() {
	eventually has_ended "$receiver"
	wait "$receiver"
	expect_equal 'the number of frames' "$(frame_checksums received.md5 | wc -l)" $video_frames
	diff <(frame_checksums "$shared/sent.md5") <(frame_checksums received.md5) >frames.log ||
		fail "the frames differ"
}

udp_ffmpeg_serve() {
	receive_mpegts "udp://$host:5004?localaddr=$host&buffer_size=4000000"
}

udp_ffmpeg_drive() {
	send_mpegts "$host:5004"
}

udp_ffmpeg_verify() {
	expect_same_frames
}

feed_count=1500

# subscribe NAME ADDRESS PORT: under Shunt, unless the name is plain.
subscribe() {
	local prefix=("${launch[@]}")
	[[ $1 != plain ]] || prefix=()
	"${prefix[@]}" "$feed" receive "$2" "$3" $feed_count &>"$1.log" &
	servers+=($!)
	echo $! >"$1.pid"
	eventually grep -qs ready "$1.log"
}

# publish ADDRESS PORT
publish() {
	run "$feed" send "$1" "$2" $feed_count $((feed_count / $(stream_seconds))) &>"sender-$2.log"
	expect_in "sender-$2.log" 'bytes=([0-9]+)'
	moved "${BASH_REMATCH[1]}"
	echo "${BASH_REMATCH[1]}" >"$shared/feed_bytes"
}

# expect_tally NAME REGEX
expect_tally() {
	eventually grep -q missing= "$1.log"
	[[ -z ${SHUNT_TEST_VERBOSE:-} ]] || echo "$1: $(tail -n 1 "$1.log")"
	expect_in "$1.log" "$2"
}

expect_whole_feed() {
	expect_tally "$1" 'missing=0 repeated=0 corrupt=0 late=0'
}

# The device's counters cannot tell which copy a subscriber read, or which subscriber.
expect_read_from_rdma() {
	"${launch[0]}" stat --json "$(<"$1.pid")" >"$1-stat.log"
	expect_in "$1-stat.log" '"totals":[^}]*"rx_bytes":[^}]*"rdma":([0-9]+)'
	[[ -z ${SHUNT_TEST_VERBOSE:-} ]] || echo "$1: ${BASH_REMATCH[1]} bytes by RDMA"
	((BASH_REMATCH[1] * 2 > $(<"$shared/feed_bytes"))) ||
		fail "$1 read only ${BASH_REMATCH[1]} bytes from RDMA"
}

# expect_roce_packets BYTES_EACH: enough of them for half of the payload.
expect_roce_packets() {
	meter_compare
	((roce * 2 * $1 > payload)) || fail "the feed did not go by RDMA: $counts"
}

udp_feed_serve() {
	subscribe only "$host6" 5010
}

udp_feed_drive() {
	publish "$host6" 5010
}

udp_feed_verify() {
	expect_whole_feed only
}

udp_multicast_feed_serve() {
	use_rdma_for_group
	subscribe first $group 5010
	subscribe second $group 5010
	subscribe plain $group 5010
}

udp_multicast_feed_prepare() {
	use_rdma_for_group
	subscribe local $group 5010
}

udp_multicast_feed_drive() {
	publish $group 5010
	expect_roce_packets 1024
	expect_whole_feed local
}

udp_multicast_feed_verify() {
	local name
	for name in first second plain; do
		expect_whole_feed $name
	done
	expect_read_from_rdma first
	expect_read_from_rdma second
}

udp_lossy_feed_prepare() {
	use_rdma_for_group 'mirror = false;'
	tc qdisc replace dev eth0 root netem loss 1%
}

udp_lossy_feed_serve() {
	udp_lossy_feed_prepare
	subscribe unicast "$host" 5010
	subscribe member $group 5011
}

udp_lossy_feed_drive() {
	publish "$host" 5010 &
	publish $group 5011
	wait $!
	expect_roce_packets 2048
}

# Between 1 and 199 are missing, which shows that there was loss and that it stayed in proportion.
udp_lossy_feed_verify() {
	local name
	for name in unicast member; do
		expect_tally $name 'missing=([1-9][0-9]?|1[0-9][0-9]) repeated=0 corrupt=0'
		expect_read_from_rdma $name
	done
}

udp_lossy_feed_undo() {
	tc qdisc delete dev eth0 root
}
