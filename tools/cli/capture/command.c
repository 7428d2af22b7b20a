/* shunt capture: its flags, its signals and its exit status. */
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "../cli.h"
#include "base/clock.h"
#include "live.h"
#include "recording.h"

#define DEFAULT_RING (32 * MIB)

struct request {
	const char *expression;
	bool reads, deletes;
	uint32_t ring_size;
};

static void end_soon(int number)
{
	(void)number;
	savefile_is_ending = true;
	alarm(SAVEFILE_PATIENCE_SECONDS);
}

static void note_stall(int number)
{
	(void)number;
	savefile_has_stalled = true;
}

/* None restarts a write, which may be waiting for a reader that has stopped. */
static void catch_signals(bool ends_gently)
{
	static const int endings[] = { SIGINT, SIGTERM, SIGHUP };

	for (size_t i = 0; ends_gently && i < ARRAY_SIZE(endings); i++) {
		struct sigaction old;

		/* As under nohup. */
		if (endings[i] != SIGHUP ||
		    (!sigaction(SIGHUP, NULL, &old) && old.sa_handler != SIG_IGN))
			sigaction(endings[i], &(struct sigaction){ .sa_handler = end_soon }, NULL);
	}
	sigaction(SIGALRM, &(struct sigaction){ .sa_handler = note_stall }, NULL);
	signal(SIGPIPE, SIG_IGN);
	signal(SIGXFSZ, SIG_IGN);
}

static void take_flag(struct request *request, struct pcapng *out, int flag)
{
	static const struct option_spec snap = { "--snap-length", OPTION_SIZE,
						 .max = PCAPNG_WHOLE_PACKETS };
	static const struct option_spec size = { "--rotate-size", OPTION_SIZE, .min = 4 * KIB,
						 .max = 1024 * GIB };
	static const struct option_spec time = { "--rotate-time", OPTION_TIME, .min = MILLISECOND,
						 .max = 366 * 86400 * SECOND };
	static const struct option_spec keep = { "--keep", OPTION_NUMBER, .min = 1,
						 .max = 1000000 };
	static const struct option_spec ring = { "--buffer", OPTION_SIZE, .min = CAPTURE_MIN_RING,
						 .max = CAPTURE_MAX_RING };

	switch (flag) {
	case 'w':
		out->file.name = optarg;
		break;
	case 'f':
		request->expression = optarg;
		break;
	case 's':
		out->snap_length = (uint32_t)cli_value(&snap, optarg);
		break;
	case 'C':
		out->rotate_size = cli_value(&size, optarg);
		break;
	case 'G':
		out->rotate_time = cli_value(&time, optarg);
		break;
	case 'W':
		out->file.keep = (uint32_t)cli_value(&keep, optarg);
		break;
	case 'B':
		request->ring_size = (uint32_t)(cli_value(&ring, optarg) & -CAPTURE_ALIGNMENT);
		break;
	case 'r':
		request->reads = true;
		break;
	default:
		request->deletes = true;
	}
}

static void check_flags(const struct request *request, const struct pcapng *out, bool has_operands)
{
	const bool is_stdout = out->file.name && !strcmp(out->file.name, "-");

	if (!out->file.name || !out->file.name[0])
		cli_usage_error("name the output with -w FILE, or -w - for a pipe");
	if (is_stdout && isatty(STDOUT_FILENO))
		cli_usage_error("-w - writes pcapng, so pipe it to a reader such as tcpdump -r -");
	if (is_stdout && out->file.is_series)
		cli_usage_error("only files can rotate");
	if (out->file.keep && !out->file.is_series)
		cli_usage_error("--keep needs --rotate-size or --rotate-time");
	if (request->reads && !has_operands)
		cli_usage_error("name the folder or the files of a recording");
	if (request->reads && request->ring_size)
		cli_usage_error("--buffer is for running processes");
	if (request->deletes && !request->reads)
		cli_usage_error("--delete needs --read");
	if (request->deletes &&
	    (is_stdout || out->file.is_series || request->expression || out->snap_length))
		cli_usage_error("--delete needs the whole recording to go to one file");
	if (request->deletes && !access(out->file.name, F_OK))
		cli_usage_error("%s exists, and may hold what --delete has deleted",
				out->file.name);
}

static bool convert_recording(struct converter *converter, bool deletes, char **paths, int count)
{
	struct recording recording = { .only_finished = deletes };
	bool is_done = true;

	for (int i = 0; i < count; i++)
		recording_add(&recording, paths[i]);
	if (!recording.count && !deletes)
		cli_fail(EXIT_PROBLEM, "there is no recording in %s", paths[0]);
	if (recording_has(&recording, converter->out.file.name))
		cli_usage_error("%s is part of the recording", converter->out.file.name);
	converter->is_recording = true;
	converter->out.file.is_sole_copy = deletes;
	convert_start(converter);
	if (converter->out.file.has_ended)
		cli_exit(EXIT_PROBLEM);
	recording_convert(&recording, converter);
	pcapng_close(&converter->out);
	if (deletes && !converter->out.file.has_ended)
		is_done = recording_delete(&recording);
	recording_free(&recording);
	return is_done;
}

static void capture_processes(struct converter *converter, uint32_t ring_size, char **words,
			      int count)
{
	int *pids = cli_allocate((size_t)count + 1, sizeof(*pids));

	for (int i = 0; i < count; i++)
		pids[i] = cli_pid(words[i]);
	live_capture(converter, pids, (size_t)count, ring_size ? ring_size : DEFAULT_RING);
	pcapng_close(&converter->out);
	free(pids);
}

static int capture_main(int argc, char **argv)
{
	static const struct option flags[] = { { "write", required_argument, NULL, 'w' },
					       { "filter", required_argument, NULL, 'f' },
					       { "snap-length", required_argument, NULL, 's' },
					       { "rotate-size", required_argument, NULL, 'C' },
					       { "rotate-time", required_argument, NULL, 'G' },
					       { "keep", required_argument, NULL, 'W' },
					       { "buffer", required_argument, NULL, 'B' },
					       { "read", no_argument, NULL, 'r' },
					       { "delete", no_argument, NULL, 'D' },
					       HELP_FLAG,
					       { 0 } };
	static struct converter converter;
	struct pcapng *out = &converter.out;
	struct request request = { 0 };
	bool is_done = true;
	int flag;

	while ((flag = cli_next_flag(argc, argv, flags, false)) != -1)
		take_flag(&request, out, flag);
	out->file.is_series = out->rotate_size || out->rotate_time;
	check_flags(&request, out, optind < argc);
	if (!out->snap_length)
		out->snap_length = PCAPNG_WHOLE_PACKETS;
	if (request.expression)
		out->filter = filter_compile(request.expression);
	catch_signals(!request.reads);
	if (request.reads)
		is_done = convert_recording(&converter, request.deletes, argv + optind,
					    argc - optind);
	else
		capture_processes(&converter, request.ring_size, argv + optind, argc - optind);
	if (!out->file.has_ended)
		cli_warn("%" PRIu64 " packet%s, and %s", out->packets, out->packets == 1 ? "" : "s",
			 converter.is_incomplete ? "some traffic is missing" : "nothing missed");
	return is_done && !converter.is_incomplete && !out->file.has_failed ? EXIT_OK
									    : EXIT_PROBLEM;
}

const struct command capture_command = {
	.name = "capture",
	.summary = "write the traffic of running processes, or of a recording, as pcapng",
	.main = capture_main,
	.help = "Usage: shunt capture -w FILE [FLAG...] [PID...]\n"
		"       shunt capture -w FILE [FLAG...] -r FOLDER...\n\n"
		"Writes the TCP and UDP traffic of the given processes and their later children,\n"
		"or of every process under Shunt that you may trace. No socket changes its path.\n"
		"It ends at SIGINT or SIGTERM, or when the given processes have ended.\n\n"
		"  -w, --write FILE        the output, or - for stdout\n"
		"  -f, --filter TEXT       keep only the packets that this pcap filter matches\n"
		"  -s, --snap-length SIZE  keep only the start of each packet, with its headers\n"
		"  -C, --rotate-size SIZE  start another numbered file at this size\n"
		"  -G, --rotate-time TIME  or this long after its first packet\n"
		"  -W, --keep N            delete all but the newest N of those files\n"
		"  -B, --buffer SIZE       for each busy thread, from 256K to 1G (default 32M)\n"
		"  -r, --read              read the folders or files of a rule with record = true\n"
		"  -D, --delete            with -r: read only finished files, and delete them\n\n"
		"The exit status is 1 if anything was missed or could not be written, and 2 for\n"
		"a mistake in the flags.\n",
};
