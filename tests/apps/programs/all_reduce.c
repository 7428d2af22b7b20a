/* all_reduce ROUNDS: sums vectors of several sizes over all ranks, and checks every element. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define LONGEST 65536

static uint64_t element(int rank, long round, int index)
{
	return ((uint64_t)round * LONGEST + (uint64_t)index + 1) * UINT64_C(0x9e3779b97f4a7c15) >>
	       (8 + rank);
}

int main(int argc, char **argv)
{
	static uint64_t own[LONGEST], sums[LONGEST];
	const long rounds = argc > 1 ? strtol(argv[1], NULL, 10) : 0;
	size_t bytes = 0;
	int rank, ranks;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	for (long round = 0; round < rounds; round++) {
		const int count = LONGEST >> round % 5 * 4;

		for (int i = 0; i < count; i++)
			own[i] = element(rank, round, i);
		MPI_Allreduce(own, sums, count, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
		for (int i = 0; i < count; i++) {
			for (int other = 0; other < ranks; other++)
				sums[i] -= element(other, round, i);
			if (sums[i]) {
				fprintf(stderr, "round %ld: element %d is wrong\n", round, i);
				MPI_Abort(MPI_COMM_WORLD, 1);
			}
		}
		bytes += (size_t)count * sizeof(*own);
	}
	printf("rank %d of %d checked %zu bytes\n", rank, ranks, bytes);
	return MPI_Finalize();
}
