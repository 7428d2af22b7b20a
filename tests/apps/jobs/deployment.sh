# shellcheck shell=bash disable=SC2034,SC2154 # See ../side and ../helpers.sh.
# The library as it reaches a user's machine.

job installed_copy
job exported_names any_path
job without_rdma_core lab any_path

# Installs under a prefix other than the configured one, as a package or a moved folder would be.
install_here() {
	[[ $path != kernel ]] || return 0
	make -C "$BUILD_DIR" install DESTDIR="$dir/root" &>install.log
	launch=("$(find "$dir/root" -type f -path '*/bin/shunt')" run)
	rm -r bin
	run cat /proc/self/maps >maps
	expect_in maps "$dir/root/[^ ]*/libshunt.so"
}

installed_copy_serve() {
	install_here
	redis_serve
}

installed_copy_drive() {
	install_here
	redis_load 4 20000
}

defined_names() {
	nm -D --defined-only --without-symbol-versions "$1" | awk '{print $3}' | sort -u
}

exported_names_drive() {
	local library=$BUILD_DIR/libshunt.so libc
	libc=$(ldd "$library" | awk '$1 ~ /^libc\.so/ {print $3}')
	defined_names "$library" >names
	expect_in names $'\nepoll_wait\n'
	# libc has __gmon_start__ in its start files, and pidfd_spawn only from 2.39 on.
	expect_equal 'what is exported besides the names of libc and shunt_*' \
		"$(defined_names "$libc" | comm -13 - names | sed '/^shunt_/d; /^pidfd_spawn/d')" __gmon_start__
	expect_equal 'what the library needs besides libc' \
		"$(readelf -d "$library" | awk '/NEEDED/ && !/\[(libc\.so|ld-linux)/')" ''
}

# The mounts are this job's alone.
without_rdma_core_confine() {
	local library
	for library in $(ldconfig -p | awk '/lib(ibverbs|rdmacm)\.so\./ {print $NF}'); do
		mount --bind /dev/null "$library"
	done
}

without_rdma_core_serve() {
	redis_serve
}

# One host needs no rdma-core to go fast; two stay on the kernel and say why.
without_rdma_core_drive() {
	redis_load 4 "$(sized 20000 500)"
	if [[ $path == rdma ]]; then
		prove_kernel_path
		SHUNT_LOG_LEVEL=info SHUNT_LOG_FILE=$dir/events.log redis_load 1 100
		expect_in events.log no_rdma_library
	else
		prove_path
	fi
}
