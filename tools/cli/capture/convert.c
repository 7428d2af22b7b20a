#include "convert.h"

#include <inttypes.h>
#include <search.h>
#include <stdlib.h>

#include "../cli.h"
#include "../output.h"
#include "base/clock.h"

#define SWEEP_INTERVAL (30 * SECOND)

static int compare_writers(const void *a, const void *b)
{
	return memcmp(a, b, sizeof(uint64_t));
}

void convert_insert(void **tree, void *item, int (*compare)(const void *, const void *))
{
	if (!tsearch(item, tree, compare))
		cli_fail(EXIT_PROBLEM, "out of memory");
}

void convert_start(struct converter *converter)
{
	list_init(&converter->streams.all);
	list_init(&converter->datagrams.all_flows);
	list_init(&converter->datagrams.all_corks);
	pcapng_open(&converter->out);
}

/* From malloc. The bytes are a process's own, so they need not be text or have an end. */
static char *plain_text(const void *bytes, size_t size)
{
	char *raw = cli_format("%.*s", (int)size, (const char *)bytes), *text;
	FILE *stream = cli_open_text(&text, &size);

	print_plain(stream, raw);
	cli_close_text(stream);
	free(raw);
	return text;
}

struct process *convert_hold_process(struct converter *converter,
				     const struct capture_header *header, int pid)
{
	struct process **known = tfind(&header->writer, &converter->processes, compare_writers);
	struct process *process = known ? *known : cli_allocate(1, sizeof(*process));

	if (!known) {
		char *program = plain_text(header->program, sizeof(header->program));

		process->writer = header->writer;
		process->network = header->network;
		process->interfaces.description = cli_format("%s[%d]", program, pid);
		convert_insert(&converter->processes, process, compare_writers);
		free(program);
	}
	process->readers++;
	return process;
}

bool convert_has_process(const struct converter *converter, uint64_t writer)
{
	return tfind(&writer, &converter->processes, compare_writers);
}

void convert_drop_process(struct converter *converter, struct process *process)
{
	const char *name = process->interfaces.description;

	if (--process->readers)
		return;
	if (process->missed.calls)
		cli_warn("%s: missed %" PRIu64 " calls with %" PRIu64 " bytes, since %s", name,
			 process->missed.calls, process->missed.bytes,
			 converter->is_recording ? "it could not write to capture.directory"
						 : "its buffer was full; see --buffer");
	if (process->hidden_bytes)
		cli_warn("%s: missed %" PRIu64 " bytes that it spliced or discarded unread", name,
			 process->hidden_bytes);
	tdelete(process, &converter->processes, compare_writers);
	free((char *)name);
	free(process);
}

void convert_note_loss(struct converter *converter, struct process *process,
		       struct capture_loss loss)
{
	struct message text = { 0 };

	if (!loss.calls)
		return;
	process->missed.calls += loss.calls;
	process->missed.bytes += loss.bytes;
	converter->is_incomplete = true;
	message_add(&text, "%s: missed %" PRIu64 " calls with %" PRIu64 " bytes",
		    process->interfaces.description, loss.calls, loss.bytes);
	pcapng_mark(&converter->out, converter->time, loss.calls, text.text);
}

void convert_warn(struct converter *converter, const char *format, ...)
{
	struct message text = { 0 };
	va_list arguments;
	char *plain;

	va_start(arguments, format);
	message_add_list(&text, format, arguments);
	va_end(arguments);
	plain = plain_text(text.text, strlen(text.text));
	cli_warn("%s", plain);
	converter->is_incomplete = true;
	pcapng_mark(&converter->out, converter->time, 0, plain);
	free(plain);
}

void convert_emit(struct converter *converter, const struct event *event,
		  const struct packet *packet)
{
	const struct capture_record *record = &event->record;
	struct packet_origin origin = { &event->process->interfaces, record->path,
					record->direction, record->time, NULL };

	if (record->flags & CAPTURE_HIDDEN && packet->length) {
		origin.comment = "missed: these bytes were spliced, or discarded unread";
		event->process->hidden_bytes += packet->length;
		converter->is_incomplete = true;
	} else if (record->flags & CAPTURE_CUT && packet->protocol == IPPROTO_UDP) {
		origin.comment = "the program read only a part of this datagram";
	} else if (endpoint_is_wildcard(&record->flow.local) || !record->flow.remote.port) {
		origin.comment = "an address of this packet is not known";
	}
	pcapng_write(&converter->out, packet, &origin);
}

void convert_note_blindness(struct converter *converter, struct process *process,
			    const void *reason, size_t size)
{
	if (!process->is_blind)
		convert_warn(converter, "%s: calls may have gone unseen (%.*s)",
			     process->interfaces.description,
			     (int)min_size(size, CAPTURE_REASON_SIZE), (const char *)reason);
	process->is_blind = true;
}

static void sweep(struct converter *converter, bool all)
{
	streams_sweep(converter, all);
	datagrams_sweep(converter, all);
	converter->next_sweep = clock_add(converter->time, SWEEP_INTERVAL);
}

void convert_event(struct converter *converter, const struct event *event)
{
	struct capture_loss loss;

	converter->time = max_u64(converter->time, event->record.time);
	if (converter->time > converter->next_sweep)
		sweep(converter, false);
	switch (event->record.kind) {
	case CAPTURE_DATAGRAM:
	case CAPTURE_UNCORK:
		datagrams_take(converter, event);
		break;
	case CAPTURE_MISSED:
		memcpy(&loss, event->payload, sizeof(loss));
		convert_note_loss(converter, event->process, loss);
		break;
	case CAPTURE_BLIND:
		convert_note_blindness(converter, event->process, event->payload,
				       event->record.size);
		break;
	default:
		streams_take(converter, event);
	}
}

void convert_finish(struct converter *converter)
{
	sweep(converter, true);
}
