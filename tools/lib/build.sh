# shellcheck shell=bash
# Out-of-tree builds for the scripts. Source it after common.sh.

BUILD_DIR=$(realpath -m -- "${BUILD_DIR:-${top:?}/build}")

# quietly LOG COMMAND...: shows the command's output only if it fails.
quietly() {
	local log=$1
	shift
	"$@" &>"$log" && return
	tail -n 60 "$log" >&2
	note "'$*' failed; the whole output is in $log"
	return 1
}

# Autoconf cannot build elsewhere from a tree that holds a build of its own, as after the README's
# installation. Then the folder gets a copy of the sources, and prints where that is.
build_sources() {
	local folder=$1
	[[ -e $top/config.status ]] || { echo "$top" && return; }
	mkdir -p "$folder/sources" &&
		tar -C "$top" -c --exclude={.git,.deps,.dirstamp,'*.o','*.a','*.so',Makefile} \
			--exclude={'config.status',config.log,build-config.h,stamp-h1,shunt.pc,'*.[157]'} \
			--anchored --exclude={'./build*',"./${BUILD_DIR#"$top"/}",./shunt,./tabulate} . |
		tar -C "$folder/sources" -x --no-same-owner &&
		find "$folder/sources/tests" -maxdepth 1 -type f -executable ! -name run -delete &&
		echo "$folder/sources"
}

# build_configure FOLDER [OPTION...]: leaves a folder that is already configured as it is.
build_configure() (
	local folder=$1 sources
	shift
	mkdir -p "$folder" && cd "$folder" || exit
	[[ $top/configure -nt $top/configure.ac ]] ||
		quietly "$folder/autoreconf.log" autoreconf -i "$top" || exit
	sources=$(build_sources "$folder") || exit
	sources=$(realpath --relative-to=. "$sources")
	grep -qsxFe "srcdir = $sources" Makefile && exit
	# What was built from the other tree names its files.
	[[ ! -e config.status ]] || find src preload tests tools -name '*.o' -delete -o -name '*.Po' -delete
	quietly "$folder/configure.log" "$sources/configure" "$@"
)

# build_make FOLDER [TARGET...]
build_make() {
	local folder=$1
	shift
	quietly "$folder/make.log" make -C "$folder" -j "$(nproc)" "$@"
}

# build_value FOLDER VARIABLE...: prints make's variables. A name may hold make's wildcard, %.
build_value() {
	make -s -C "$1" --eval "value: ; @echo \$(foreach name,\$(filter ${*:2},\$(.VARIABLES)),\$(\$(name)))" value
}
