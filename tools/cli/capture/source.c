#include "source.h"

const char *header_check(const struct capture_header *header, uint64_t room)
{
	if (header->magic != CAPTURE_MAGIC)
		return "it is no recording of Shunt's";
	if (header->version != CAPTURE_VERSION)
		return "it is from another version of Shunt";
	if (!header->size || header->size % CAPTURE_ALIGNMENT || header->size > room)
		return "its header is damaged";
	return NULL;
}

static bool is_valid(const struct capture_record *record)
{
	if (record->direction > TX || record->path >= PATH_COUNT)
		return false;
	switch (record->kind) {
	case CAPTURE_STREAM:
		return record->size <= record->length && record->length <= CAPTURE_MAX_SEGMENT;
	case CAPTURE_DATAGRAM:
		/* Linux makes at most 128 datagrams of one call. */
		return record->size <= record->length && record->length <= CAPTURE_MAX_PAYLOAD &&
		       (!record->offset || record->length / record->offset <= 1024);
	case CAPTURE_COUNT:
		return record->size == sizeof(uint64_t);
	case CAPTURE_MISSED:
		return record->size == sizeof(struct capture_loss);
	case CAPTURE_BLIND:
		return true;
	default:
		return record->kind < CAPTURE_KINDS && !record->size && !record->length;
	}
}

bool source_peek(struct lane_reader *source)
{
	struct capture_record *record = &source->next.record;

	while (!source->has_next && source->head != source->tail && !source->is_damaged) {
		const size_t offset = source->head % source->size, to_end = source->size - offset;
		const uint64_t left = source->tail - source->head;

		if (left <= source->size && source->data[offset] == CAPTURE_WRAP &&
		    to_end <= left && !source->load) {
			source->head += to_end;
			continue;
		}
		source->is_damaged = left > source->size || min_u64(left, to_end) < sizeof(*record);
		if (source->is_damaged)
			break;
		memcpy(record, source->data + offset, sizeof(*record));
		source->has_next = record->kind != CAPTURE_WRAP && is_valid(record) &&
				   capture_record_room(record->size) <= min_u64(left, to_end);
		source->is_damaged = !source->has_next;
		source->next.process = source->process;
		source->next.payload = source->data + offset + sizeof(*record);
		source->time = record->time;
	}
	return source->has_next;
}

/* The sources form a heap, with the earliest first. */
static void sift_down(struct lane_reader **heap, size_t count, size_t at)
{
	for (size_t child; (child = 2 * at + 1) < count; at = child) {
		struct lane_reader *const parent = heap[at];

		child += child + 1 < count && heap[child + 1]->time < heap[child]->time;
		if (parent->time <= heap[child]->time)
			return;
		heap[at] = heap[child];
		heap[child] = parent;
	}
}

void sources_merge(struct converter *converter, struct lane_reader **sources, size_t count,
		   uint64_t until)
{
	for (size_t i = count / 2; i-- > 0;)
		sift_down(sources, count, i);
	while (count && sources[0]->time <= until && !converter->out.file.has_ended) {
		struct lane_reader *const source = sources[0];

		if (source->has_next) {
			convert_event(converter, &source->next);
			source->head += capture_record_room(source->next.record.size);
			source->has_next = false;
		}
		while (!source_peek(source) && source->load && source->load(converter, source))
			continue;
		if (!source->has_next) {
			sources[0] = sources[--count];
			sources[count] = source;
		}
		sift_down(sources, count, 0);
	}
}
