# shellcheck shell=bash disable=SC2154 # See ../side and ../helpers.sh.

job sockperf lab plain_peers slow_in_lab

sockperf_serve() {
	serve 5001 sockperf server --tcp -i "$host" -p 5001
}

sockperf_drive() {
	# Without a rate, sockperf sizes its tables for 600,000 messages a second and overruns them.
	run sockperf ping-pong --tcp -i "$host" -p 5001 -m 4000 -t "$(load_seconds)" --data-integrity \
		--mps "$(sized 1000000 10000)" &>sockperf.log
	expect_not_in sockperf.log 'ERROR.*'
	expect_in sockperf.log 'dropped messages = 0; # duplicated messages = 0; # out-of-order messages = 0'
	expect_in sockperf.log 'Total Run[^=]*=[^=]*=[^=]*SentMessages=[0-9]+; ReceivedMessages=([0-9]+)'
	moved $((BASH_REMATCH[1] * 2 * 4000))
}
