# shellcheck shell=bash
# The packages that each job needs, and their installation.

# Rows are: Debian's package, a proof, and dnf's package if its name differs, or - if it has none.
# The proof is a program, a file, pc:NAME for pkg-config or so:NAME for a shared library; with it,
# what was installed in another way counts, and other distributions learn what they lack.
declare -A package_rows=(
	[build]='
		gcc gcc
		g++ g++ gcc-c++
		libc6-dev /usr/include/stdio.h glibc-devel
		make make
		autoconf autoreconf
		automake automake
		pkg-config pkg-config pkgconf-pkg-config
		libconfig-dev so:libconfig libconfig
		libibverbs-dev pc:libibverbs rdma-core-devel
		librdmacm-dev pc:librdmacm rdma-core-devel'
	[tests]='
		libgtest-dev pc:gtest gtest-devel
		libsodium23 so:libsodium libsodium
		faketime faketime libfaketime
		iproute2 ip iproute
		procps ps procps-ng'
	[cli]='
		jq jq
		nftables nft
		prometheus promtool golang-github-prometheus
		liburing-dev pc:liburing liburing-devel
		clang clang
		libclang-rt-dev /usr/share/doc/libclang-rt-dev compiler-rt'
	[capture]='
		tcpdump tcpdump'
	[lab]='
		qemu-system-x86 qemu-system-x86_64 -
		busybox-static /usr/share/doc/busybox-static -
		cpio cpio
		kmod modprobe
		xz-utils xz xz
		iproute2 rdma iproute
		nftables nft
		ibverbs-providers /etc/libibverbs.d/rxe.driver libibverbs'
	[demo]='
		sockperf sockperf
		redis-server redis-server redis
		iproute2 ss iproute
		redis-tools redis-benchmark redis'
	[compare-host]='
		jq jq
		iperf3 iperf3
		nginx-light nginx nginx
		wrk wrk -
		ucx-utils ucx_perftest ucx
		hyperfine hyperfine'
	[compare-lab]='
		jq jq
		perftest ib_write_lat'
	[apps]='
		iperf3 iperf3
		ffmpeg ffmpeg ffmpeg-free
		nftables nft
		nginx-light nginx nginx
		curl curl
		wrk wrk -
		socat socat
		openssl openssl
		python3 /usr/bin/python3
		python3-zmq /usr/lib/python3/dist-packages/zmq
		memcached memcached
		haproxy haproxy'
	[slow-apps]='
		postgresql /usr/lib/postgresql postgresql-server
		openssh-server sshd
		openssh-client ssh openssh-clients
		default-jdk-headless javac java-devel
		nodejs node
		srt-tools srt-live-transmit srt
		gstreamer1.0-tools gst-launch-1.0 gstreamer1
		gstreamer1.0-plugins-base /usr/share/doc/gstreamer1.0-plugins-base gstreamer1-plugins-base
		gstreamer1.0-plugins-good /usr/share/doc/gstreamer1.0-plugins-good gstreamer1-plugins-good
		tshark tshark wireshark-cli
		libquickfix-dev pc:quickfix -
		libopenmpi-dev pc:ompi-c -
		openmpi-bin mpirun -
		libpython3.11-testsuite /usr/lib/python3.11/test/test_socket.py -'
	[fuzz]='
		clang clang
		libclang-rt-dev /usr/share/doc/libclang-rt-dev compiler-rt'
	[coverage]='
		clang clang
		libclang-rt-dev /usr/share/doc/libclang-rt-dev compiler-rt
		llvm llvm-cov'
	[tar]='
		gzip gzip'
	[binary]='
		gzip gzip'
	[deb]='
		build-essential /usr/share/build-essential -
		debhelper dh'
	[rpm]='
		rpm rpmbuild rpm-build'
	[packaging]='
		git git
		clang clang
		cpio cpio
		gcc-aarch64-linux-gnu aarch64-linux-gnu-gcc
		libc6-dev-arm64-cross /usr/aarch64-linux-gnu/include/stdio.h -
		bash-completion /usr/share/bash-completion/bash_completion
		man-db man
		lintian lintian -'
	[lint]='
		git git
		clang clang
		clang-format clang-format clang-tools-extra
		clang-tidy clang-tidy clang-tools-extra
		libquickfix-dev pc:quickfix -
		libopenmpi-dev pc:ompi-c -
		shellcheck shellcheck ShellCheck'
)

is_debian() {
	grep -qsx 'ID=debian' /etc/os-release
}

uses_dnf() {
	grep -qsE '^ID(_LIKE)?=.*\<(fedora|rhel)\>' /etc/os-release
}

# package_present PACKAGE PROOF
package_present() {
	case $2 in
	pc:*) pkg-config --exists "${2#pc:}" 2>/dev/null ;;
	so:*) [[ $(ldconfig -p) == *$'\t'"${2#so:}.so."* ]] ;;
	/*) [[ -e $2 ]] ;;
	*) have "$2" ;;
	esac && return
	# A proof may be absent from an installed package: slim images leave out /usr/share/doc, and
	# the files are Debian's.
	if uses_dnf; then
		rpm -q --whatprovides -- "$1" &>/dev/null
	else
		[[ $(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null) == installed ]]
	fi
}

# packages_missing GROUP...: prints them on one line, by this system's names.
packages_missing() {
	local group package proof for_dnf
	for group; do
		while read -r package proof for_dnf; do
			[[ $package ]] || continue
			! uses_dnf || package=${for_dnf:-$package}
			if package_present "$package" "$proof"; then
				continue
			elif [[ $package == - ]]; then
				note "dnf has no package for $proof, so some of '$group' cannot run here"
			else
				echo "$package"
			fi
		done <<<"${package_rows[$group]}"
	done | sort -u | paste -sd ' '
}

# packages_demand NAMES
packages_demand() {
	! uses_dnf || die "run this first (on RHEL, with EPEL and CRB or PowerTools enabled): dnf install $1"
	die "install these first (the names are Debian's): $1"
}

packages_require() {
	local missing
	missing=$(packages_missing "$@")
	[[ -z $missing ]] || packages_demand "$missing"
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
	is_debian || packages_demand "${missing[*]}"
	if ((EUID != 0)); then
		have sudo || die "sudo is missing; as root, run: apt-get install ${missing[*]}"
		as_root=(sudo)
	fi
	note "installing ${missing[*]}"
	"${as_root[@]}" bash -c "$(declare -f install_without_services)"'
		install_without_services "$@"' - "${missing[@]}" ||
		die "could not install ${missing[*]}"
}
