# shellcheck shell=bash disable=SC2154 # See ../side and ../helpers.sh.

job video_gstreamer_unicast lab defaults slow
job video_gstreamer_multicast lab defaults any_path slow
job video_gstreamer_multicast_iface lab defaults any_path slow
job video_ffmpeg_multicast lab defaults any_path slow_in_lab
job video_srt lab defaults slow

video_group=239.1.0.1

# prove_video_sent: the sender's part of the proof for a group.
prove_video_sent() {
	[[ $path != rdma ]] || expect_roce_packets 1400
}

# prove_video_received BYTES: the member's part. The firewall has dropped at least that much.
prove_video_received() {
	if [[ $path == rdma ]]; then
		expect_dropped_copies "$1"
	else
		prove_sole_member_reads
	fi
}

# Raw video arrives bit for bit. These frames of 64x64 are small enough for udpsrc's default buffer.
raw_video_mib=2

# Scanning every plugin would take minutes under emulation.
choose_plugins() {
	local name
	mkdir plugins
	for name in coreelements rawparse rtp udp; do
		ln -s /usr/lib/*/gstreamer-1.0/"libgst$name.so" plugins
	done
	export GST_PLUGIN_SYSTEM_PATH=$dir/plugins
}

# receive_rtp [UDPSRC_PROPERTY...]
receive_rtp() {
	local caps='application/x-rtp,media=video,clock-rate=90000,encoding-name=RAW'
	caps+=',sampling=YCbCr-4:2:2,depth=(string)8,width=(string)64,height=(string)64'
	choose_plugins
	make_data sent $raw_video_mib
	serve 5004 gst-launch-1.0 udpsrc port=5004 "caps=$caps" "$@" ! rtpvrawdepay ! \
		filesink location=received buffer-mode=unbuffered
	eventually grep -q 'New clock' 5004.log
}

# send_rtp UDPSINK_PROPERTY...
send_rtp() {
	choose_plugins
	make_data sent $raw_video_mib
	run gst-launch-1.0 filesrc location=sent ! \
		rawvideoparse format=uyvy width=64 height=64 "framerate=$(sized 64 10)/1" ! \
		rtpvrawpay ! udpsink port=5004 "$@" &>sender.log
	moved $((raw_video_mib << 20))
}

# has_size FILE BYTES
has_size() {
	(($(stat -c %s "$1") >= $2))
}

expect_raw_video() {
	eventually has_size received $((raw_video_mib << 20))
	cmp sent received
}

video_gstreamer_unicast_serve() {
	receive_rtp
}

video_gstreamer_unicast_drive() {
	send_rtp "host=$host"
}

video_gstreamer_unicast_verify() {
	expect_raw_video
}

video_gstreamer_multicast_confine() {
	add_multicast_link
}

# The arguments are further properties, here and for the sender.
video_gstreamer_multicast_serve() {
	allow_groups
	drop_kernel_copies $video_group $((raw_video_mib << 19))
	receive_rtp address=$video_group "$@"
}

video_gstreamer_multicast_drive() {
	allow_groups
	send_rtp host=$video_group "$@"
	prove_video_sent
}

video_gstreamer_multicast_verify() {
	expect_raw_video
	prove_video_received $((raw_video_mib << 19))
}

video_gstreamer_multicast_undo() {
	[[ $role != server ]] || allow_kernel_copies
}

video_gstreamer_multicast_iface_confine() {
	add_multicast_link
}

video_gstreamer_multicast_iface_serve() {
	video_gstreamer_multicast_serve multicast-iface=eth0
}

video_gstreamer_multicast_iface_drive() {
	video_gstreamer_multicast_drive multicast-iface=eth0
}

video_gstreamer_multicast_iface_verify() {
	video_gstreamer_multicast_verify
}

video_gstreamer_multicast_iface_undo() {
	video_gstreamer_multicast_undo
}

# Under half of what send_mpegts sends.
mpegts_half=400000

video_ffmpeg_multicast_confine() {
	add_multicast_link
}

video_ffmpeg_multicast_serve() {
	allow_groups
	drop_kernel_copies $video_group $mpegts_half
	receive_mpegts "udp://$video_group:5004"
	eventually has_joined $video_group
}

video_ffmpeg_multicast_drive() {
	allow_groups
	send_mpegts $video_group:5004
	prove_video_sent
}

video_ffmpeg_multicast_verify() {
	expect_same_frames
	prove_video_received $mpegts_half
}

video_ffmpeg_multicast_undo() {
	video_gstreamer_multicast_undo
}

# SRT gives up on a packet that is later than this many milliseconds.
srt_latency() {
	sized 500 3000
}

# Each of the three hops starts on the kernel, so the stream has to be longer.
lengthen_video() {
	# shellcheck disable=SC2034 # See udp.sh.
	video_frames=$(sized 400 300)
}

# Shown if frames are missing, to tell which hop dropped them.
log_drops() {
	{
		grep Udp: /proc/net/snmp
		"${launch[0]}" stat | sed '/^$/,$d'
	} &>"$shared/${role:?}-drops.log" || true
}

# A relay on each side, as in a contribution link: ffmpeg, UDP, SRT, UDP, ffmpeg.
video_srt_serve() {
	lengthen_video
	receive_mpegts udp://127.0.0.1:5004
	serve 9000 srt-live-transmit -loglevel:warning -v "srt://:9000?latency=$(srt_latency)" udp://127.0.0.1:5004
}

# The payload is counted once, so the proof fails if any of the three hops stays on the kernel.
video_srt_drive() {
	lengthen_video
	serve 5000 srt-live-transmit -v udp://127.0.0.1:5000 "srt://$host:9000"
	eventually grep -q 'SRT target connected' 5000.log
	send_mpegts 127.0.0.1:5000
	eventually test -e "$shared/frames.arrived"
	log_drops
}

video_srt_meanwhile() {
	! has_ended "$receiver" || : >"$shared/frames.arrived"
}

video_srt_verify() {
	log_drops
	expect_same_frames
}
