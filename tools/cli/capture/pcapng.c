/* The blocks are those of draft-ietf-opsawg-pcapng, in this host's byte order. */
#include "pcapng.h"

#include <stdlib.h>

#include "../cli.h"
#include "build-config.h"

#define BYTE_ORDER_MAGIC 0x1a2b3c4d
/* libpcap 1.10 refuses a second interface of type RAW. */
#define LINKTYPE_ETHERNET 1
#define NANOSECONDS 9
#define MAX_OPTIONS_SIZE 2048
#define MAX_TEXT 512

enum block_type {
	BLOCK_INTERFACE = 1,
	BLOCK_STATISTICS = 5,
	BLOCK_PACKET = 6,
	BLOCK_SECTION = 0x0a0d0d0a
};

enum option_code {
	OPT_COMMENT = 1,
	SHB_USERAPPL = 4,
	IF_NAME = 2,
	IF_DESCRIPTION = 3,
	IF_TSRESOL = 9,
	EPB_FLAGS = 2,
	EPB_DROPCOUNT = 4,
	ISB_IFDROP = 5
};

enum {
	EPB_INBOUND = 1,
	EPB_OUTBOUND = 2
};

struct options {
	size_t size;
	uint8_t bytes[MAX_OPTIONS_SIZE];
};

static size_t padded(size_t size)
{
	return (size + 3) & ~(size_t)3;
}

static uint8_t *put(uint8_t *to, const void *bytes, size_t size)
{
	memset(mempcpy(to, bytes, size), 0, padded(size) - size);
	return to + padded(size);
}

static void add_option(struct options *options, enum option_code code, const void *value,
		       size_t size)
{
	const uint16_t header[] = { (uint16_t)code, (uint16_t)size };

	put(put(options->bytes + options->size, header, sizeof(header)), value, size);
	options->size += sizeof(header) + padded(size);
}

static void add_text(struct options *options, enum option_code code, const char *text)
{
	if (text)
		add_option(options, code, text, strnlen(text, MAX_TEXT));
}

static void write_block(struct pcapng *out, enum block_type type, struct iovec fields,
			struct iovec data, const struct options *options)
{
	const uint32_t end_of_options = 0;
	const uint32_t start[] = { type, (uint32_t)(4 * sizeof(uint32_t) + fields.iov_len +
						    padded(data.iov_len) + options->size) };
	uint8_t *to = put(savefile_add(&out->file, start[1]), start, sizeof(start));

	to = put(to, fields.iov_base, fields.iov_len);
	if (data.iov_len)
		to = put(to, data.iov_base, data.iov_len);
	to = put(to, options->bytes, options->size);
	put(put(to, &end_of_options, sizeof(end_of_options)), &start[1], sizeof(start[1]));
}

#define FIELDS(array) ((struct iovec){ (void *)(array), sizeof(array) })
#define NO_DATA ((struct iovec){ 0 })

static uint32_t add_interface(struct pcapng *out, const char *name, const char *description)
{
	const uint32_t fields[] = { LINKTYPE_ETHERNET, out->snap_length };
	struct options options = { 0 };

	add_text(&options, IF_NAME, name);
	add_text(&options, IF_DESCRIPTION, description);
	add_option(&options, IF_TSRESOL, &(uint8_t){ NANOSECONDS }, 1);
	write_block(out, BLOCK_INTERFACE, FIELDS(fields), NO_DATA, &options);
	return out->interface_count++;
}

/* tcpdump wants an interface before any packet has come. That one also has the losses. */
void pcapng_open(struct pcapng *out)
{
	const uint32_t major_version = 1;
	const uint32_t fields[] = { BYTE_ORDER_MAGIC, major_version, UINT32_MAX, UINT32_MAX };
	struct options options = { 0 };

	savefile_next(&out->file);
	out->section++;
	out->interface_count = 0;
	out->first_time = out->drops = 0;
	add_text(&options, SHB_USERAPPL, PACKAGE_STRING);
	add_text(
		&options, OPT_COMMENT,
		"Each packet is what a program sent or read. Its headers were made up afterwards.");
	write_block(out, BLOCK_SECTION, FIELDS(fields), NO_DATA, &options);
	add_interface(out, "shunt", "all processes");
	savefile_flush(&out->file);
}

static uint32_t interface_of(struct pcapng *out, const struct packet_origin *origin)
{
	struct interfaces *interfaces = origin->interfaces;

	if (interfaces->section != out->section)
		memset(interfaces->ids, 0, sizeof(interfaces->ids));
	interfaces->section = out->section;
	if (!interfaces->ids[origin->path])
		interfaces->ids[origin->path] =
			add_interface(out, path_name(origin->path), interfaces->description);
	return interfaces->ids[origin->path];
}

static void rotate_if_due(struct pcapng *out, uint64_t time, size_t next_size)
{
	if (out->first_time &&
	    ((out->rotate_size && out->file.size + next_size > out->rotate_size) ||
	     (out->rotate_time && time > out->first_time &&
	      time - out->first_time >= out->rotate_time)))
		pcapng_open(out);
}

static void write_packet(struct pcapng *out, const struct packet_origin *origin, struct iovec data,
			 size_t length)
{
	const uint32_t fields[] = { interface_of(out, origin), (uint32_t)(origin->time >> 32),
				    (uint32_t)origin->time, (uint32_t)data.iov_len,
				    (uint32_t)length };
	const uint32_t flags = origin->direction == RX ? EPB_INBOUND : EPB_OUTBOUND;
	struct options options;

	options.size = 0;
	add_option(&options, EPB_FLAGS, &flags, sizeof(flags));
	if (out->unmarked_drops)
		add_option(&options, EPB_DROPCOUNT, &out->unmarked_drops, sizeof(uint64_t));
	add_text(&options, OPT_COMMENT, out->unmarked);
	add_text(&options, OPT_COMMENT, origin->comment);
	write_block(out, BLOCK_PACKET, FIELDS(fields), data, &options);
}

void pcapng_write(struct pcapng *out, const struct packet *packet,
		  const struct packet_origin *origin)
{
	static uint8_t bytes[PACKET_MAX_SIZE];
	const size_t headers = packet_build(packet, bytes);
	const size_t size = min_size(headers + packet->size, out->snap_length);
	/* For the block's own fields, and an interface before it. */
	const size_t overhead = 256;

	if (out->file.has_ended ||
	    (out->filter &&
	     !filter_accepts(out->filter, bytes, headers + packet->size, headers + packet->length)))
		return;
	rotate_if_due(out, origin->time, size + overhead);
	if (!out->first_time)
		out->first_time = max_u64(origin->time, 1);
	write_packet(out, origin, (struct iovec){ bytes, size }, headers + packet->length);
	out->packets++;
	out->unmarked_drops = 0;
	free(out->unmarked);
	out->unmarked = NULL;
}

void pcapng_mark(struct pcapng *out, uint64_t time, uint64_t calls, const char *text)
{
	const uint32_t fields[] = { 0, (uint32_t)(time >> 32), (uint32_t)time };
	struct options options = { 0 };

	out->drops += calls;
	out->unmarked_drops += calls;
	if (!out->unmarked)
		out->unmarked = cli_format("%s", text);
	add_text(&options, OPT_COMMENT, text);
	add_option(&options, ISB_IFDROP, &out->drops, sizeof(out->drops));
	write_block(out, BLOCK_STATISTICS, FIELDS(fields), NO_DATA, &options);
}

void pcapng_tick(struct pcapng *out, uint64_t now)
{
	rotate_if_due(out, now, 0);
	savefile_flush(&out->file);
}

void pcapng_close(struct pcapng *out)
{
	savefile_close(&out->file);
	free(out->unmarked);
}
