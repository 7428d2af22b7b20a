/* A strict reader of pcapng that shares no code with the writer. */
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

struct Packet {
	int protocol;
	std::string source, destination;
	uint16_t from, to;
	uint32_t sequence;
	uint8_t flags;
	std::string payload;
	size_t length; /* of the payload before any cut */
	uint64_t time, drops;
	std::string path, process, comment;
	bool is_inbound;
};

/* One direction of a connection. */
struct Stream {
	std::string bytes; /* with a zero for each that is missing */
	size_t missing = 0, syns = 0, fins = 0, resets = 0;
	std::set<std::string> paths, processes;
};

struct Pcapng {
	explicit Pcapng(const std::string &file);

	/* Fails the case if a byte appears twice. */
	Stream stream(uint16_t from, uint16_t to) const;
	std::vector<Packet> datagrams(uint16_t to) const;

	std::vector<Packet> packets;
	std::string marks; /* the comments of its statistics, a line each */
	uint64_t drops = 0;
};
