# shellcheck shell=bash disable=SC2154 # See ../side and ../helpers.sh.

job openmpi lab slow

openmpi_build() {
	mpicc -O2 -o "$shared/all_reduce" "$top/tests/apps/programs/all_reduce.c"
}

# In place of ssh: mpirun leaves the command for its daemon in a file.
openmpi_meanwhile() {
	[[ -e $shared/daemon.command && ! -e daemon.log ]] || return 0
	"${launch[@]}" sh "$shared/daemon.command" &>daemon.log &
}

openmpi_drive() {
	local places=(--oversubscribe --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo)
	[[ $path != rdma ]] || places=(--host "192.0.2.2,$host" --mca plm_rsh_agent "$shared/agent"
		--mca plm_rsh_no_tree_spawn 1 --leave-session-attached
		--mca btl_tcp_if_include eth0 --mca oob_tcp_if_include eth0)
	cat >"$shared/agent" <<-END
		#!/bin/sh
		shift
		echo "\$*" >"$shared/daemon.new" && mv "$shared/daemon.new" "$shared/daemon.command"
		exec sleep 600
	END
	chmod +x "$shared/agent"
	run_seconds=300 run mpirun --allow-run-as-root -n 2 --bind-to none "${places[@]}" \
		--mca pml ob1 --mca btl tcp,self --mca mpi_yield_when_idle 1 \
		"$shared/all_reduce" "$(sized 2000 150)" &>mpirun.log
	expect_in mpirun.log 'rank 1 of 2 checked'
	expect_in mpirun.log 'rank 0 of 2 checked ([0-9]+) bytes'
	moved $((2 * BASH_REMATCH[1]))
}
