# shellcheck shell=bash
# RHEL 8's compiler and headers, and other systems' libc, from conda-forge. Source it after build.sh.

# conda_folder NAME PACKAGE...: installs them unless they are there already, and prints where.
conda_folder() {
	local folder=${cache:?}/sysroots/$1
	shift
	if [[ $(cat "$folder/installed" 2>/dev/null) != "$*" ]]; then
		note "installing $* with micromamba"
		rm -rf "$folder" && mkdir -p "${folder%/*}" || return
		quietly "$folder.log" micromamba create -y -p "$folder" --override-channels \
			-c conda-forge "$@" || return
		echo "$*" >"$folder/installed"
	fi
	echo "$folder"
}

# sysroot_folder GLIBC_VERSION
sysroot_folder() {
	local folder
	folder=$(conda_folder "glibc-$1" "sysroot_linux-64=$1") &&
		echo "$folder/x86_64-conda-linux-gnu/sysroot"
}

# Prints why the packages cannot be had, if so.
sysroots_obstacle() {
	if [[ $(uname -m) != x86_64 ]]; then
		echo "this host is not x86-64"
	elif ! have micromamba; then
		echo "micromamba is missing"
	fi
}

# Sets $toolchain to configure's options for the oldest system: gcc 8, glibc 2.28 and rdma-core 28.
# shellcheck disable=SC2034 # For the caller.
choose_oldest_toolchain() {
	local folder
	folder=$(conda_folder rhel8 g{cc,xx}_impl_linux-64=8.5 sysroot_linux-64=2.28 rdma-core=28.9) || return
	# The packaged specs would put that folder on the run path of everything that is linked.
	toolchain=("CC=$folder/bin/x86_64-conda-linux-gnu-gcc -specs=builtin.specs"
		"CXX=$folder/bin/x86_64-conda-linux-gnu-g++" "PKG_CONFIG_LIBDIR=$folder/lib/pkgconfig" PKG_CONFIG_PATH=)
}
