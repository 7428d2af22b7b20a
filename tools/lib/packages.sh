# shellcheck shell=bash
# The Debian packages that each job needs, and their installation.

# Rows are "package proof". The proof is a program, a file, or pc:NAME for pkg-config; with it,
# what was installed in another way counts, and other distributions learn what they lack.
declare -A package_rows=(
	[build]='
		gcc gcc
		g++ g++
		libc6-dev /usr/include/stdio.h
		make make
		autoconf autoreconf
		automake automake
		pkg-config pkg-config
		libconfig-dev pc:libconfig
		libibverbs-dev pc:libibverbs
		librdmacm-dev pc:librdmacm'
	[tests]='
		libgtest-dev pc:gtest
		libsodium23 pc:libsodium
		faketime faketime
		iproute2 ip
		procps ps'
	[cli]='
		jq jq
		nftables nft
		prometheus promtool
		liburing-dev pc:liburing
		clang clang
		libclang-rt-dev /usr/share/doc/libclang-rt-dev'
	[lab]='
		qemu-system-x86 qemu-system-x86_64
		busybox-static /usr/share/doc/busybox-static
		cpio cpio
		kmod modprobe
		xz-utils xz
		iproute2 rdma
		nftables nft
		ibverbs-providers /etc/libibverbs.d/rxe.driver'
	[demo]='
		sockperf sockperf
		redis-server redis-server
		iproute2 ss
		redis-tools redis-benchmark'
	[compare-host]='
		jq jq
		iperf3 iperf3
		nginx-light nginx
		wrk wrk
		ucx-utils ucx_perftest
		hyperfine hyperfine'
	[compare-lab]='
		jq jq
		perftest ib_write_lat'
	[apps]='
		iperf3 iperf3
		ffmpeg ffmpeg
		nftables nft
		nginx-light nginx
		curl curl
		wrk wrk
		socat socat
		openssl openssl
		python3 /usr/bin/python3
		python3-zmq /usr/lib/python3/dist-packages/zmq
		memcached memcached
		haproxy haproxy'
	[slow-apps]='
		postgresql /usr/lib/postgresql
		openssh-server sshd
		openssh-client ssh
		default-jdk-headless javac
		nodejs node
		srt-tools srt-live-transmit
		gstreamer1.0-tools gst-launch-1.0
		gstreamer1.0-plugins-base /usr/share/doc/gstreamer1.0-plugins-base
		gstreamer1.0-plugins-good /usr/share/doc/gstreamer1.0-plugins-good
		libquickfix-dev pc:quickfix
		libpython3.11-testsuite /usr/lib/python3.11/test/test_socket.py'
	[fuzz]='
		clang clang
		libclang-rt-dev /usr/share/doc/libclang-rt-dev'
	[coverage]='
		clang clang
		libclang-rt-dev /usr/share/doc/libclang-rt-dev
		llvm llvm-cov'
	[tar]='
		gzip gzip'
	[deb]='
		build-essential /usr/share/build-essential
		debhelper dh'
	[rpm]='
		rpm rpmbuild'
	[packaging]='
		git git
		clang clang
		cpio cpio
		gcc-aarch64-linux-gnu aarch64-linux-gnu-gcc
		libc6-dev-arm64-cross /usr/aarch64-linux-gnu/include/stdio.h
		bash-completion /usr/share/bash-completion/bash_completion
		man-db man
		lintian lintian'
	[lint]='
		git git
		clang clang
		clang-format clang-format
		clang-tidy clang-tidy
		libquickfix-dev pc:quickfix
		shellcheck shellcheck'
)

package_present() {
	# Slim images leave out /usr/share/doc, so a proof may be absent from an installed package.
	case $2 in
	pc:*) pkg-config --exists "${2#pc:}" 2>/dev/null ;;
	/*) [[ -e $2 ]] ;;
	*) have "$2" ;;
	esac || [[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]
}

# packages_missing GROUP...: prints them on one line.
packages_missing() {
	local group package proof
	for group; do
		while read -r package proof; do
			[[ -z $package ]] || package_present "$package" "$proof" || echo "$package"
		done <<<"${package_rows[$group]}"
	done | sort -u | paste -sd ' '
}

packages_require() {
	local missing
	missing=$(packages_missing "$@")
	[[ -z $missing ]] || die "install these first (the names are Debian's): $missing"
}

# Runs as root. Debian starts a server when it is installed, unless policy-rc.d forbids it.
# The servers are wanted only as programs, so those installed here do not start at boot either.
install_without_services() {
	local policy=/usr/sbin/policy-rc.d before output unit
	services() {
		find /etc/systemd/system/multi-user.target.wants -type l -printf '%f\n' 2>/dev/null | sort
	}
	if [[ ! -e $policy ]]; then
		trap 'rm -f /usr/sbin/policy-rc.d' EXIT
		printf '#!/bin/sh\nexit 101\n' >$policy
		chmod +x $policy
	fi
	before=$(services)
	export DEBIAN_FRONTEND=noninteractive
	apt-get -qq update
	if ! output=$(apt-get -qq -y -o Dpkg::Use-Pty=0 -o DPkg::Lock::Timeout=300 install \
		--no-install-recommends --no-remove "$@" 2>&1); then
		tail -n 30 <<<"$output" >&2
		return 1
	fi
	for unit in $(services | comm -13 <(echo "$before") -); do
		systemctl --quiet disable "$unit" 2>/dev/null || true
	done
}

# packages_install GROUP...
packages_install() {
	local missing as_root=()
	read -ra missing <<<"$(packages_missing "$@")"
	((${#missing[@]})) || return 0
	grep -qsx 'ID=debian' /etc/os-release || packages_require "$@"
	if ((EUID != 0)); then
		have sudo || die "sudo is missing; as root, run: apt-get install ${missing[*]}"
		as_root=(sudo)
	fi
	note "installing ${missing[*]}"
	"${as_root[@]}" bash -c "$(declare -f install_without_services)"'
		install_without_services "$@"' - "${missing[@]}" ||
		die "could not install ${missing[*]}"
}
