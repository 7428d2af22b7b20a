# shellcheck shell=bash disable=SC2154 # See ../side and ../helpers.sh.

job iperf3 lab plain_peers slow_in_lab

iperf3_serve() {
	serve 5201 iperf3 --server --forceflush
}

# After each test the server closes its listener and opens another, refusing clients in between.
iperf3_meanwhile() {
	[[ $(<5201.log) != *'Server listening'*'Server listening'* ]] || : >"$shared/listens.again"
}

# iperf3 stops counting when the sender has finished, so the receiver's total is the one to trust.
# The window bounds what is still in the kernel's buffers then, and so goes uncounted.
iperf3_transfer() {
	local bytes
	bytes=$(($(sized 256 8) << 20))
	run iperf3 --bytes $bytes --window 128K --json "$@" >iperf3.log
	expect_not_in iperf3.log '"error":.*'
	expect_in iperf3.log '"sum_received":[^}]*"bytes":[[:space:]]*([0-9]+)'
	((BASH_REMATCH[1] >= bytes / 2)) || fail "only ${BASH_REMATCH[1]} of $bytes bytes arrived"
	moved "${BASH_REMATCH[1]}"
}

iperf3_drive() {
	iperf3_transfer --client "$host" --zerocopy
	eventually test -e "$shared/listens.again"
	iperf3_transfer --client "$host6" --reverse --parallel 2
}
