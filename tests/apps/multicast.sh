# shellcheck shell=bash disable=SC2154 # Set by side.
# Multicast with default settings, and the proof of its path. A sender gives the kernel a copy of
# each datagram on every path, so the bytes that the kernel carried prove nothing.

# add_multicast_link: for NAME_confine. Gives one host the eth0 and the route that guests have.
add_multicast_link() {
	[[ $path == rdma ]] || ip -batch - <<-END
		link add eth0 up type veth peer name eth1
		link set eth1 up
		address add 192.0.2.1/24 dev eth0
		route add 224.0.0.0/4 dev eth0
	END
}

# Between hosts a group needs a rule. On one host it needs nothing.
allow_groups() {
	[[ $path == rdma ]] || return 0
	echo 'rules = ({ address = "239.1.0.0/16"; path = "rdma"; });' >shunt.conf
	export SHUNT_CONFIG=$dir/shunt.conf
}

# has_joined GROUP
has_joined() {
	[[ $(ip -4 maddress show dev eth0) == *" $1"* ]]
}

# prove_group_reads FAST PLAIN LEAST: on one host, once the members have read everything. Those under
# Shunt read FAST datagrams in all, none fewer than LEAST, and the others read PLAIN.
# The kernel counts a datagram when it is read, and as an error when a member's filter drops it.
prove_group_reads() {
	local fast=$1 plain=$2 least=$3 reads filtered counts
	[[ $(</proc/net/snmp) =~ Udp:\ ([0-9]+)\ [0-9]+\ ([0-9]+) ]]
	reads=$((BASH_REMATCH[1] - plain)) filtered=${BASH_REMATCH[2]}
	counts="$fast datagrams, $reads read from the kernel, $filtered copies filtered"
	[[ -z ${SHUNT_TEST_VERBOSE:-} ]] || echo "$counts"
	if [[ $path == kernel ]]; then
		((reads >= fast)) || fail "the kernel should have carried everything: $counts"
	else
		((reads >= 0 && reads * 4 < least && filtered * 4 > fast * 3)) ||
			fail "a member stayed on the kernel: $counts"
	fi
}

# prove_sole_member_reads: the same for the only member, which may stop just short of the end.
prove_sole_member_reads() {
	local least
	[[ $(</proc/net/snmp) =~ Udp:\ [0-9]+\ [0-9]+\ [0-9]+\ ([0-9]+) ]]
	least=$((BASH_REMATCH[1] * 9 / 10))
	prove_group_reads $least 0 $least
}

# drop_kernel_copies GROUP BYTES: on a member's guest. Beyond that many bytes the firewall drops the
# group's datagrams, so only RDMA can make the output whole.
drop_kernel_copies() {
	[[ $path == rdma ]] || return 0
	allow_kernel_copies
	nft -f - <<-END
		table inet copies {
			counter dropped {}
			chain in {
				type filter hook input priority 0
				ip daddr $1 udp dport != 4791 quota over $2 bytes counter name dropped drop
			}
		}
	END
}

allow_kernel_copies() {
	[[ $path != rdma ]] || nft 'table inet copies; delete table inet copies'
}

# expect_dropped_copies BYTES
expect_dropped_copies() {
	[[ $(nft list counter inet copies dropped) =~ bytes\ ([0-9]+) ]]
	[[ -z ${SHUNT_TEST_VERBOSE:-} ]] || echo "${BASH_REMATCH[1]} bytes of kernel copies dropped"
	((BASH_REMATCH[1] >= $1)) || fail "the firewall dropped only ${BASH_REMATCH[1]} bytes"
}
