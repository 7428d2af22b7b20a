/*
 * A libFuzzer target for what shunt capture reads: the input is a file of a recording, and then the
 * contents of a ring. Whatever it holds, the output must be a chain of whole blocks.
 */
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "../../tools/cli/capture/reader.h"
#include "../../tools/cli/capture/recording.h"
#include "../../tools/cli/cli.h"
#include "base/clock.h"

#define OUTPUT_FD 200
#define INPUT_FD 201

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

static void require(bool condition)
{
	if (!condition)
		abort();
}

static void make_file(int number, const void *contents, size_t size)
{
	const int fd = memfd_create("fuzz", 0);

	require(write(fd, contents, size) == (ssize_t)size && dup2(fd, number) == number);
	close(fd);
}

static struct converter *begin(bool is_recording)
{
	static struct converter converter;

	converter = (struct converter){ .out = { .file.name = "/proc/self/fd/200",
						 .snap_length = PCAPNG_WHOLE_PACKETS },
					.is_recording = is_recording };
	make_file(OUTPUT_FD, "", 0);
	convert_start(&converter);
	return &converter;
}

static void end(struct converter *converter)
{
	const off_t size = (pcapng_close(&converter->out), lseek(OUTPUT_FD, 0, SEEK_END));
	off_t at = 0;

	for (uint32_t length, again; at < size; at += length)
		require(pread(OUTPUT_FD, &length, sizeof(length), at + 4) == sizeof(length) &&
			length >= 12 && length % 4 == 0 &&
			pread(OUTPUT_FD, &again, sizeof(again), at + length - 4) == sizeof(again) &&
			again == length);
	require(size && at == size && !converter->out.file.has_failed && !converter->processes);
}

static void read_as_file(const uint8_t *data, size_t size)
{
	struct converter *converter = begin(true);
	struct recording recording = { 0 };

	make_file(INPUT_FD, data, size);
	recording_add(&recording, "/proc/self/fd/201");
	recording_convert(&recording, converter);
	recording_free(&recording);
	end(converter);
}

/* Two processes read the same ring, each from its own place. */
static void read_as_ring(const uint8_t *data, size_t size)
{
	struct capture_header header;
	struct lane_reader readers[2], *heap[2];
	struct converter *converter;
	size_t count = 0;

	if (size < sizeof(header) + CAPTURE_ALIGNMENT)
		return;
	memcpy(&header, data, sizeof(header));
	converter = begin(false);
	for (size_t i = 0; i < 2; i++) {
		header.writer += i;
		readers[i] = (struct lane_reader){
			.process = convert_hold_process(converter, &header, header.pid),
			.data = data + sizeof(header),
			.size = (size - sizeof(header)) & -CAPTURE_ALIGNMENT,
			.head = i ? header.head & -CAPTURE_ALIGNMENT : 0,
			.tail = header.tail + (i ? header.head : 0),
		};
		if (reader_peek(&readers[i]))
			heap[count++] = &readers[i];
	}
	readers_merge(converter, heap, count, FOREVER);
	convert_drop_process(converter, readers[0].process);
	convert_finish(converter);
	convert_drop_process(converter, readers[1].process);
	end(converter);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	read_as_file(data, size);
	read_as_ring(data, size);
	return 0;
}
