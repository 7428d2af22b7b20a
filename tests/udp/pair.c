#include "udp/pair.h"

static _Thread_local uint8_t buffer[LARGEST + 32];

struct pair pair_open(enum net_family family)
{
	struct pair pair = { .sender = net_socket(family, SOCK_DGRAM | SOCK_CLOEXEC),
			     .receiver = net_socket(family, SOCK_DGRAM | SOCK_CLOEXEC),
			     .family = family };

	pair.to = net_address_for(family, net_bind(pair.receiver, family, 0));
	return pair;
}

struct pair pair_beside(const struct pair *other)
{
	return (struct pair){ .sender = net_socket(other->family, SOCK_DGRAM | SOCK_CLOEXEC),
			      .receiver = other->receiver,
			      .family = other->family,
			      .to = other->to };
}

struct pair pair_reversed(const struct pair *pair)
{
	return (struct pair){ .sender = pair->receiver,
			      .receiver = pair->sender,
			      .family = pair->family,
			      .to = net_address_for(pair->family, net_port(pair->sender)) };
}

struct pair pair_fast(enum net_family family)
{
	struct pair pair = pair_open(family);

	pair_make_fast(&pair);
	return pair;
}

void pair_close(const struct pair *pair)
{
	MUST(close(pair->sender));
	MUST(close(pair->receiver));
}

void pair_send(struct pair *pair, size_t size)
{
	pattern_fill(buffer, size, pair->sent++, 0);
	CHECK_EQ(MUST(sendto(pair->sender, buffer, size, 0, &pair->to.any, pair->to.size)), size);
}

void pair_send_plainly(struct pair *pair, size_t size)
{
	pattern_fill(buffer, size, pair->sent++, 0);
	CHECK_EQ(KERNEL_CALL(SYS_sendto, pair->sender, buffer, size, 0, &pair->to.any,
			     pair->to.size),
		 size);
}

void pair_receive(struct pair *pair, size_t size)
{
	CHECK_EQ(MUST(recv(pair->receiver, buffer, sizeof(buffer), 0)), size);
	pattern_check(buffer, size, pair->received++, 0);
}

void pair_receive_by(struct pair *pair, size_t size, bool is_fast)
{
	const uint64_t before = status_of(pair->receiver).fast_bytes_received;

	CHECK_EQ(net_await(pair->receiver, POLLIN), POLLIN);
	CHECK_EQ(kernel_has_input(pair->receiver), !is_fast);
	pair_receive(pair, size);
	CHECK_EQ(status_of(pair->receiver).fast_bytes_received - before, is_fast ? size : 0);
}

void pair_exchange(struct pair *pair, size_t size)
{
	pair_send(pair, size);
	pair_receive(pair, size);
}

void pause_for_upgrade(void)
{
	usleep(test_path() == SHUNT_PATH_RDMA ? 40000 : 100);
}

void pair_make_fast(struct pair *pair)
{
	const uint64_t before = status_of(pair->sender).fast_bytes_sent;

	do {
		pair_exchange(pair, SMALL);
		pause_for_upgrade();
	} while (test_has_shunt() && status_of(pair->sender).fast_bytes_sent == before);
	pair_exchange_fast(pair, SMALL);
}

bool kernel_has_input(int fd)
{
	struct pollfd entry = { .fd = fd, .events = POLLIN };
	struct timespec zero = { 0 };

	return KERNEL_CALL(SYS_ppoll, &entry, 1, &zero, NULL, 8) > 0 && entry.revents & POLLIN;
}

bool lease_lapsed(const struct pair *pair, const struct shunt_status *before, size_t size)
{
	return test_path() == SHUNT_PATH_RDMA &&
	       status_of(pair->sender).fast_bytes_sent - before->fast_bytes_sent != size;
}

void pair_exchange_fast(struct pair *pair, size_t size)
{
	const size_t fast = test_has_shunt() ? size : 0;
	struct shunt_status sender, receiver;
	bool through_kernel;

	do {
		sender = status_of(pair->sender);
		receiver = status_of(pair->receiver);
		pair_send(pair, size);
		CHECK_EQ(net_await(pair->receiver, POLLIN), POLLIN);
		through_kernel = kernel_has_input(pair->receiver);
		pair_receive(pair, size);
	} while (through_kernel && test_path() == SHUNT_PATH_RDMA);
	CHECK_EQ(through_kernel, !test_has_shunt());
	CHECK_EQ(status_of(pair->sender).fast_bytes_sent - sender.fast_bytes_sent, fast);
	CHECK_EQ(status_of(pair->receiver).fast_bytes_received - receiver.fast_bytes_received,
		 fast);
	AWAIT(status_of(pair->sender).send_path == test_path());
	AWAIT(status_of(pair->receiver).receive_path == test_path());
}

void pair_exchange_slow(struct pair *pair)
{
	for (int i = 0; i < 40; i++) {
		pair_send(pair, SMALL);
		AWAIT(kernel_has_input(pair->receiver));
		pair_receive(pair, SMALL);
		usleep(200);
	}
}

void check_is_empty(int fd)
{
	CHECK_FAILS(recv(fd, buffer, sizeof(buffer), MSG_DONTWAIT), EAGAIN);
}

void await_arrivals(void)
{
	if (test_path() == SHUNT_PATH_RDMA)
		usleep(500000);
}

void pair_await_reason(struct pair *pair, int fd, const char *reason)
{
	do {
		pair_exchange(pair, SMALL);
		usleep(1000);
	} while (test_has_shunt() && strcmp(status_of(fd).reason, reason) != 0);
	status_check_reason(fd, reason);
}

struct net_address address_any(enum net_family family, uint16_t port)
{
	const struct sockaddr_in v4 = { .sin_family = AF_INET, .sin_port = htons(port) };
	const struct sockaddr_in6 v6 = { .sin6_family = AF_INET6, .sin6_port = htons(port) };
	struct net_address address = { .size = family == NET_IPV4 ? sizeof(v4) : sizeof(v6) };

	memcpy(&address.storage, family == NET_IPV4 ? (const void *)&v4 : &v6, address.size);
	return address;
}

const void *control_find(struct msghdr *message, int level, int type)
{
	for (struct cmsghdr *header = CMSG_FIRSTHDR(message); header;
	     header = CMSG_NXTHDR(message, header))
		if (header->cmsg_level == level && header->cmsg_type == type)
			return CMSG_DATA(header);
	return NULL;
}

void parcel_init(struct parcel *parcel, struct pair *pair, size_t size)
{
	pattern_fill(parcel->bytes, size, pair->sent++, 0);
	memset(parcel->control, 0, sizeof(parcel->control));
	parcel->part = (struct iovec){ parcel->bytes, size };
	parcel->message = (struct msghdr){
		&pair->to.any, pair->to.size, &parcel->part, 1, parcel->control, 0, 0
	};
}

void parcel_add(struct parcel *parcel, int level, int type, const void *value, size_t size)
{
	char *end = parcel->control + parcel->message.msg_controllen;

	memcpy(end, &(struct cmsghdr){ CMSG_LEN(size), level, type }, sizeof(struct cmsghdr));
	memcpy(end + CMSG_LEN(0), value, size);
	parcel->message.msg_controllen += CMSG_SPACE(size);
}

void parcel_send(struct parcel *parcel, const struct pair *pair)
{
	const uint64_t before = status_of(pair->sender).fast_bytes_sent;
	const size_t size = parcel->part.iov_len;

	CHECK_EQ(MUST(sendmsg(pair->sender, &parcel->message, 0)), size);
	if (test_path() == SHUNT_PATH_SHM) {
		CHECK_EQ(status_of(pair->sender).fast_bytes_sent - before, size);
		CHECK(!kernel_has_input(pair->receiver));
	}
	/* See lease_lapsed(). */
	status_check_reason_is_not(pair->sender, "kernel_call");
	status_check_reason_is_not(pair->sender, "socket_option");
	status_check_reason_is_not(pair->receiver, "socket_option");
}

ssize_t parcel_receive(struct parcel *parcel, int fd, int flags)
{
	parcel->part = (struct iovec){ parcel->bytes, sizeof(parcel->bytes) };
	parcel->message = (struct msghdr){ &parcel->name,
					   sizeof(parcel->name),
					   &parcel->part,
					   1,
					   parcel->control,
					   sizeof(parcel->control),
					   0 };
	return recvmsg(fd, &parcel->message, flags);
}

int parcel_number(struct parcel *parcel, int level, int type)
{
	const uint8_t *value = control_find(&parcel->message, level, type);
	struct cmsghdr header;
	int number = 0;

	CHECK(value);
	memcpy(&header, value - CMSG_LEN(0), sizeof(header));
	CHECK(header.cmsg_len == CMSG_LEN(1) || header.cmsg_len == CMSG_LEN(sizeof(number)));
	memcpy(&number, value, header.cmsg_len - CMSG_LEN(0));
	return number;
}
