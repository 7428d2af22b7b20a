# shellcheck shell=bash disable=SC2034,SC2154 # These variables are shared with side and the jobs.
# What the jobs are written with. Each side works in its own folder, $dir.

programs=$top/tests/apps/programs

# Sets $host, the server's address, and $launch, the prefix for this side's programs.
enter_side() {
	chmod 755 "$dir"
	cd "$dir" || exit
	export HOME=$dir LC_ALL=C SHUNT_CONFIG=${SHUNT_CONFIG:-/dev/null}
	unset "${!http_proxy@}" "${!https_proxy@}" "${!all_proxy@}" "${!HTTPS_PROXY@}" "${!ALL_PROXY@}"
	# A busy machine keeps a reader waiting for a processor, and the proof must not depend on that.
	[[ ${traits:?} == *' defaults '* ]] ||
		export SHUNT_STREAM_STALL=${SHUNT_STREAM_STALL:-1s} SHUNT_RDMA_TIMEOUT=${SHUNT_RDMA_TIMEOUT:-5s}
	host=127.0.0.1 host6=::1 launch=() servers=()
	if [[ $path == rdma ]]; then
		host=192.0.2.1 host6=2001:db8::1
		export SHUNT_RDMA_PEERS=192.0.2.0/24,2001:db8::/64
	fi
	if [[ $path != kernel && $plain_sides != "$role" ]]; then
		launch=("${SHUNT_TEST_COMMAND:-$dir/bin/shunt}" run)
		[[ ${SHUNT_TEST_COMMAND:-} ]] || install -D -t bin "$shared"/{shunt,libshunt.so}
	fi
	mkfifo never
	exec {never}<>never
}

# Sleeps a little without starting a process, which is slow under emulation.
pause() {
	read -rt "$1" -u "$never" || true
}

# sized NATIVE EMULATED
sized() {
	if [[ $path == rdma ]]; then echo "$2"; else echo "$1"; fi
}

# How long to apply a load. It must outlast an upgrade, which in the lab is as slow as start-up was,
# and end well within the time that `run` allows.
load_seconds() {
	sized 1 $((2 + 2 * (start_up_seconds < 15 ? start_up_seconds : 15)))
}

# run COMMAND...: a program on this side, under Shunt unless the side is plain.
run() {
	timeout -k 5 "${run_seconds:-120}" "${launch[@]}" "$@"
}

listening() {
	local hex tables
	printf -v hex %04X "$1"
	tables=$(</proc/net/tcp)$(</proc/net/tcp6)
	[[ $tables =~ :$hex\ 0+:0000\ 0A || $(</proc/net/udp)$(</proc/net/udp6) =~ :$hex\ 0+:0000 ]]
}

# eventually COMMAND...
eventually() {
	local deadline=$((SECONDS + 90))
	until "$@"; do
		((SECONDS < deadline)) || fail "never came true: $*"
		expect_servers_alive
		pause 0.1
	done
}

# serve PORT COMMAND...: starts a server that must last to the end of the job. Sets $server_pid.
serve() {
	local port=$1
	shift
	"${launch[@]}" "$@" &>"$port.log" &
	server_pid=$!
	servers+=("$server_pid")
	eventually listening "$port"
}

expect_servers_alive() {
	local pid
	for pid in "${servers[@]}"; do
		kill -0 "$pid" 2>/dev/null || {
			wait "$pid" || fail "a server died with status $?"
			fail "a server exited"
		}
	done
}

# expect_equal WHAT GOT WANTED
expect_equal() {
	[[ $2 == "$3" ]] || fail "$1 is '$2', not '$3'"
}

# expect_in FILE REGEX: leaves the groups in BASH_REMATCH.
expect_in() {
	[[ $(<"$1") =~ $2 ]] || fail "nothing in $1 matches '$2'"
}

# expect_not_in FILE REGEX
expect_not_in() {
	[[ ! $(<"$1") =~ $2 ]] || fail "$1 has '${BASH_REMATCH[0]}'"
}

# make_data FILE MIB: the same bytes on both sides, with no period to hide a lost or repeated piece.
make_data() {
	head -c "$2M" /dev/zero | openssl enc -chacha20 -K "$(printf %064d 1)" -iv "$(printf %032d 1)" >"$1"
}

make_certificate() {
	openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test \
		-addext "subjectAltName=IP:$host" -keyout key.pem -out "$shared/certificate.pem" 2>openssl.log
}

# Sets $as_user to a prefix for programs that refuse to be root, and gives them this folder.
choose_user() {
	as_user=()
	((EUID == 0)) || return 0
	chown nobody "$dir"
	as_user=(setpriv --reuid nobody --regid "$(id -g nobody)" --clear-groups)
}
