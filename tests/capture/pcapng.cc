#include "capture/pcapng.h"

#include <arpa/inet.h>

#include <fstream>
#include <map>
#include <sstream>

#include "harness/cases.h"

namespace
{
using Options = std::map<int, std::string>;

template <class Number> Number number_at(const std::string &bytes, size_t at)
{
	Number number;

	CHECK(at + sizeof(number) <= bytes.size());
	memcpy(&number, bytes.data() + at, sizeof(number));
	return number;
}

size_t padded(size_t size)
{
	return (size + 3) / 4 * 4;
}

Options options_at(const std::string &body, size_t at)
{
	Options options;

	for (; number_at<uint16_t>(body, at); at += 4 + padded(number_at<uint16_t>(body, at + 2)))
		options[number_at<uint16_t>(body, at)] +=
			body.substr(at + 4, number_at<uint16_t>(body, at + 2));
	CHECK_EQ(at + 4, body.size());
	return options;
}

void check_sum(const std::string &bytes)
{
	uint64_t sum = 0;

	for (size_t i = 0; i < bytes.size(); i++)
		sum += (uint64_t)(uint8_t)bytes[i] << (i % 2 ? 0 : 8);
	CHECK_EQ(sum % 0xffff, 0);
}

std::string address_text(const std::string &address)
{
	char text[INET6_ADDRSTRLEN];

	return inet_ntop(address.size() == 4 ? AF_INET : AF_INET6, address.data(), text,
			 sizeof(text));
}

Packet parse(const std::string &frame, size_t length)
{
	const bool ipv4 = ntohs(number_at<uint16_t>(frame, 12)) == 0x0800;
	const size_t start = ipv4 ? 34 : 54, size = length - start;
	const std::string addresses = frame.substr(ipv4 ? 26 : 22, ipv4 ? 8 : 32);
	Packet packet{};
	size_t header = 8;

	packet.protocol = (uint8_t)frame.at(ipv4 ? 23 : 20);
	packet.source = address_text(addresses.substr(0, addresses.size() / 2));
	packet.destination = address_text(addresses.substr(addresses.size() / 2));
	packet.from = ntohs(number_at<uint16_t>(frame, start));
	packet.to = ntohs(number_at<uint16_t>(frame, start + 2));
	CHECK_EQ(ntohs(number_at<uint16_t>(frame, ipv4 ? 16 : 18)), ipv4 ? size + 20 : size);
	if (ipv4)
		check_sum(frame.substr(14, 20));
	if (frame.size() == length)
		check_sum(addresses + '\0' + (char)packet.protocol + (char)(size >> 8) +
			  (char)size + frame.substr(start));
	if (packet.protocol == IPPROTO_TCP) {
		packet.sequence = ntohl(number_at<uint32_t>(frame, start + 4));
		packet.flags = (uint8_t)frame.at(start + 13);
		header = (size_t)(uint8_t)frame.at(start + 12) / 16 * 4;
	}
	packet.payload = frame.substr(start + header);
	packet.length = size - header;
	return packet;
}

Packet read_packet(const std::string &body, std::vector<Options> &interfaces)
{
	const size_t size = number_at<uint32_t>(body, 12);
	Packet packet = parse(body.substr(20, size), number_at<uint32_t>(body, 16));
	Options options = options_at(body, 20 + padded(size));
	Options &interface = interfaces.at(number_at<uint32_t>(body, 0));

	CHECK(interface[9] == "\x09");
	packet.time = (uint64_t)number_at<uint32_t>(body, 4) << 32 | number_at<uint32_t>(body, 8);
	packet.path = interface[2];
	packet.process = interface[3];
	packet.comment = options[1];
	packet.is_inbound = number_at<uint32_t>(options[2], 0) == 1;
	packet.drops = options.count(4) ? number_at<uint64_t>(options[4], 0) : 0;
	return packet;
}
} // namespace

Pcapng::Pcapng(const std::string &file)
{
	std::ostringstream contents;
	std::vector<Options> interfaces;

	contents << std::ifstream(file, std::ios::binary).rdbuf();

	const std::string bytes = contents.str();

	CHECK_EQ(number_at<uint32_t>(bytes, 0), 0x0a0d0d0a);
	for (size_t at = 0, size; at < bytes.size(); at += size) {
		const auto type = number_at<uint32_t>(bytes, at);

		size = number_at<uint32_t>(bytes, at + 4);
		CHECK_EQ(number_at<uint32_t>(bytes, at + size - 4), size);

		const std::string body = bytes.substr(at + 8, size - 12);

		if (type == 1) {
			interfaces.push_back(options_at(body, 8));
		} else if (type == 5) {
			marks += options_at(body, 12)[1] + "\n";
			drops = number_at<uint64_t>(options_at(body, 12)[5], 0);
		} else if (type == 6) {
			packets.push_back(read_packet(body, interfaces));
		}
	}
}

Stream Pcapng::stream(uint16_t from, uint16_t to) const
{
	std::multimap<int32_t, const Packet *> ordered;
	Stream stream;

	for (const Packet &packet : packets)
		if (packet.protocol == IPPROTO_TCP && packet.from == from && packet.to == to)
			ordered.emplace(ordered.empty()
						? 0
						: (int32_t)(packet.sequence -
							    ordered.find(0)->second->sequence),
					&packet);

	int32_t next = ordered.empty() ? 0 : ordered.begin()->first;

	for (const auto &[position, packet] : ordered) {
		const int32_t gap = position - next;

		CHECK(gap >= 0);
		stream.bytes += std::string((size_t)gap, '\0') + packet->payload +
				std::string(packet->length - packet->payload.size(), '\0');
		stream.missing += (size_t)gap + packet->length - packet->payload.size();
		stream.syns += !!(packet->flags & TH_SYN);
		stream.fins += !!(packet->flags & TH_FIN);
		stream.resets += !!(packet->flags & TH_RST);
		next = position + (int32_t)packet->length + !!(packet->flags & (TH_SYN | TH_FIN));
		if (packet->length) {
			stream.paths.insert(packet->path);
			stream.processes.insert(packet->process);
		}
	}
	return stream;
}

std::vector<Packet> Pcapng::datagrams(uint16_t to) const
{
	std::vector<Packet> found;

	for (const Packet &packet : packets)
		if (packet.protocol == IPPROTO_UDP && packet.to == to)
			found.push_back(packet);
	return found;
}
