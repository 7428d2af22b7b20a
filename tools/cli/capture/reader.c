#include "reader.h"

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
		return record->size <= record->length &&
		       (!record->segment || record->length / record->segment <= 1024);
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

bool reader_peek(struct lane_reader *reader)
{
	struct capture_record *record = &reader->next.record;

	while (!reader->has_next && reader->head != reader->tail && !reader->is_damaged) {
		const size_t offset = reader->head % reader->size, to_end = reader->size - offset;
		const uint64_t left = reader->tail - reader->head;

		if (left <= reader->size && reader->data[offset] == CAPTURE_WRAP &&
		    to_end <= left && !reader->load) {
			reader->head += to_end;
			continue;
		}
		reader->is_damaged = left > reader->size || min_u64(left, to_end) < sizeof(*record);
		if (reader->is_damaged)
			break;
		memcpy(record, reader->data + offset, sizeof(*record));
		reader->has_next = record->kind != CAPTURE_WRAP && is_valid(record) &&
				   capture_record_room(record->size) <= min_u64(left, to_end);
		reader->is_damaged = !reader->has_next;
		reader->next.process = reader->process;
		reader->next.payload = reader->data + offset + sizeof(*record);
		reader->time = record->time;
	}
	return reader->has_next;
}

/* The readers form a heap, with the earliest first. */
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

void readers_merge(struct converter *converter, struct lane_reader **readers, size_t count,
		   uint64_t until)
{
	for (size_t i = count / 2; i-- > 0;)
		sift_down(readers, count, i);
	while (count && readers[0]->time <= until && !converter->out.file.has_ended) {
		struct lane_reader *const reader = readers[0];

		if (reader->has_next) {
			convert_event(converter, &reader->next);
			reader->head += capture_record_room(reader->next.record.size);
			reader->has_next = false;
		}
		while (!reader_peek(reader) && reader->load && reader->load(converter, reader))
			continue;
		if (!reader->has_next) {
			readers[0] = readers[--count];
			readers[count] = reader;
		}
		sift_down(readers, count, 0);
	}
}
