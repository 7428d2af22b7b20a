# shellcheck shell=bash disable=SC2154 # See ../side and ../helpers.sh.
# tshark must rebuild each program's own bytes from a capture of the server and from a recording of
# the client, while their path changes.

[[ $path == kernel ]] || job capture_quickfix lab any_path slow
[[ $path == kernel ]] || job capture_rtp lab any_path slow

# On one host both ends record into one folder, so each byte is there twice.
start_recording() {
	records=$shared/records
	[[ $path != rdma ]] || records=$dir/records
	mkdir -p "$records"
	export SHUNT_RECORD=true SHUNT_CAPTURE_DIRECTORY=$records
}

start_capture() {
	"${launch[0]}" capture -w live.pcapng "$server_pid" 2>capture.log &
	capture=$!
	eventually grep -q capturing capture.log
}

stop_capture() {
	kill -INT "$capture"
	wait "$capture" || fail "the capture missed something"
}

# sends_by PID PATH
sends_by() {
	[[ $("${launch[0]}" stat --json "$1" 2>&1) == *"\"tx_path\":\"$2\""* ]]
}

# settle PID kernel|fast: returns when more has gone that way.
settle() {
	if [[ $2 == fast ]]; then
		eventually sends_by "$1" "$path"
	else
		eventually stays_on_kernel "$1"
	fi
	pause "$(sized 0.2 2)"
}

stays_on_kernel() {
	! sends_by "$1" "$path"
}

# Shared memory cannot fail, so on one host the second seal stands in for that.
change_paths() {
	settle "$1" fast
	"${launch[0]}" disable "$1"
	settle "$1" kernel
	"${launch[0]}" enable "$1"
	settle "$1" fast
	if [[ $path == rdma ]]; then
		# Not on the way out, where a refused packet would end Soft-RoCE's management queue for good.
		nft 'table inet cut { chain in { type filter hook input priority -1; udp dport 4791 drop; }; }'
	else
		"${launch[0]}" disable "$1"
	fi
	settle "$1" kernel
}

mend_fabric() {
	[[ $path != rdma ]] || nft delete table inet cut 2>/dev/null || true
}

hex() {
	od -An -v -tx1 "$1" | tr -d ' \n'
}

# expect_path_changes FIELDS: their first column is each packet's path.
expect_path_changes() {
	[[ $(cut -f 1 "$1" | uniq | tr '\n' ' ') =~ kernel\ $path\ .*kernel\ $path\ .*kernel ]] ||
		fail "the paths in $1 are $(cut -f 1 "$1" | uniq | tr '\n' ' ')"
}

# expect_session FILE: the trader's transcript is in the shared folder.
expect_session() {
	local orders
	tshark -r "$1" -o fix.desegment:TRUE -z follow,tcp,raw,0 -Y 'tcp.dstport == 9878 && tcp.len > 0' \
		-T fields -e frame.interface_name -e fix.MsgType -e tcp.analysis.flags >dissected 2>tshark.log
	sed '/^=====/,$d; /^$/d' dissected >fields
	cmp <(sed -n '/^Node 1/,$ {/^[0-9a-f]*$/p}' dissected | tr -d '\n') <(hex "$shared/sent")
	cmp <(sed -n '/^Node 1/,$ s/^\t//p' dissected | tr -d '\n') <(hex "$shared/received")
	orders=$(grep -ao $'\x0135=D\x01' "$shared/sent" | wc -l)
	expect_equal "the number of orders dissected" "$(cut -f 2 fields | tr , '\n' | grep -cx D)" "$orders"
	expect_equal "what tshark finds odd" "$(cut -f 3 fields | sort -u)" ''
	expect_path_changes fields
}

capture_quickfix_build() {
	# shellcheck source=tests/apps/jobs/trading.sh
	. "$top/tests/apps/jobs/trading.sh"
	quickfix_build
}

capture_quickfix_serve() {
	[[ $path == rdma ]] || start_recording
	quickfix_serve
	start_capture
}

capture_quickfix_drive() {
	local trader
	start_recording
	fix_settings initiator TRADER EXCHANGE
	"${launch[@]}" "$shared/fix" trader fix.cfg 0 &>trader.log &
	trader=$!
	change_paths $trader
	touch enough
	wait $trader
	cp sent received "$shared"
	"${launch[0]}" capture -r "$records" -w recorded.pcapng 2>recording.log
	expect_session recorded.pcapng
}

capture_quickfix_verify() {
	stop_capture
	expect_session live.pcapng
}

capture_quickfix_undo() {
	mend_fabric
}

# expect_rtp FILE PACKETS: the second has the packets that GStreamer handled, end to end.
expect_rtp() {
	tshark -r "$1" -d udp.port==5004,rtp -Y 'rtp.version == 2' \
		-T fields -e frame.interface_name -e udp.payload >packets 2>tshark.log
	cmp <(cut -f 2 packets | tr -d '\n') <(hex "$2")
	expect_path_changes packets
}

capture_rtp_serve() {
	[[ $path == rdma ]] || start_recording
	choose_plugins
	serve 5004 gst-launch-1.0 udpsrc port=5004 ! filesink location=received buffer-mode=unbuffered
	eventually grep -q 'New clock' 5004.log
	start_capture
}

capture_rtp_drive() {
	local sender
	start_recording
	choose_plugins
	# A job in the background ignores SIGINT, at which GStreamer ends its stream.
	env --default-signal=INT "${launch[@]}" gst-launch-1.0 -e filesrc location=/dev/urandom ! \
		rawvideoparse format=uyvy width=64 height=64 "framerate=$(sized 64 4)/1" ! rtpvrawpay ! \
		tee name=both ! queue max-size-buffers=1 ! udpsink port=5004 "host=$host" \
		both. ! queue ! filesink location=sent &>sender.log &
	sender=$!
	change_paths $sender
	kill -INT $sender
	wait $sender
	"${launch[0]}" capture -r "$records" -w recorded.pcapng 2>recording.log
	expect_rtp recorded.pcapng sent
}

capture_rtp_verify() {
	stop_capture
	expect_rtp live.pcapng received
}

capture_rtp_undo() {
	mend_fabric
}
