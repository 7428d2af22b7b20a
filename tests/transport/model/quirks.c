/* Each thing that some NIC does and a software device does not. */
#include <arpa/inet.h>
#include <string.h>
#include <unistd.h>

#include "transport/model/cases.h"

#define HARDWARE_STAMPS (SOF_TIMESTAMPING_RX_HARDWARE | SOF_TIMESTAMPING_RAW_HARDWARE)
/* The model reads two clocks one after the other, on a machine that may stand still. */
#define STAMP_SLACK UINT64_C(100000000)

/* An emulated host can stand still for longer than a lease, so a few may go through the kernel. */
static void check_flows(struct flow_end *flow, int count)
{
	int fast = 0;

	flow_make_fast(flow);
	for (int i = 0; i < count; i++)
		fast += flow_step(flow, 64);
	CHECK(fast > count * 3 / 4);
}

/* Whatever the formats of its stamps, a busy clock page, or its idea of the source QP. */
TEST_IN_C(Device, CarriesDatagramsWithoutLoss)
{
	struct flow_end flow;

	hosts_begin();
	flow = flow_open(SERVER_ADDRESS);
	net_set_option(flow.fd, SOL_SOCKET, SO_TIMESTAMPING, HARDWARE_STAMPS);
	check_flows(&flow, 120);
	hosts_end();
}

/* Returns the hardware stamp of the next 64 bytes, less the offset of the device's clock. */
static uint64_t receive_stamp(int fd)
{
	_Alignas(struct cmsghdr) char control[256];
	char bytes[64];
	struct msghdr message = { .msg_iov = &(struct iovec){ bytes, sizeof(bytes) },
				  .msg_iovlen = 1,
				  .msg_control = control,
				  .msg_controllen = sizeof(control) };
	struct timespec stamps[3] = { 0 };

	CHECK_EQ(recvmsg(fd, &message, MSG_WAITALL), sizeof(bytes));
	if (message.msg_controllen)
		memcpy(stamps, control + CMSG_LEN(0), sizeof(stamps));
	return stamps[2].tv_sec ? (uint64_t)stamps[2].tv_sec * 1000000000 +
					  (uint64_t)stamps[2].tv_nsec - MODEL_PTP_OFFSET
				: 0;
}

static void check_stamps(int fd)
{
	static const char bytes[64];
	const bool has_stamps = the_model()->profile->clocks & CLOCK_FREE_RUNNING;
	int stamped = 0;

	for (int i = 0; i < 20; i++) {
		const uint64_t before = stamp_now();
		uint64_t stamp;

		hosts_meet();
		if (!is_server) {
			CHECK_EQ(send(fd, bytes, sizeof(bytes), 0), sizeof(bytes));
			continue;
		}
		stamp = receive_stamp(fd);
		stamped += stamp != 0;
		CHECK(!stamp ||
		      (stamp > before - STAMP_SLACK && stamp < stamp_now() + STAMP_SLACK));
	}
	CHECK(!is_server || (has_stamps ? stamped > 15 : !stamped));
}

TEST_IN_C(Device, StampsDatagramsByItsPtpClock)
{
	struct flow_end flow;

	hosts_begin();
	flow = flow_open(SERVER_ADDRESS);
	if (!is_server)
		MUST(connect(flow.fd, (const struct sockaddr *)&flow.to, sizeof(flow.to)));
	flow_make_fast(&flow);
	net_set_option(flow.fd, SOL_SOCKET, SO_TIMESTAMPING, HARDWARE_STAMPS);
	check_stamps(flow.fd);
	hosts_end();
}

/* Without a clock, only the kernel's driver could give them. */
TEST_IN_C(Device, StampsAStreamByItsPtpClockOrLeavesItToTheKernel)
{
	struct end ends[2];
	bool has_stamps;

	hosts_begin();
	ends[0] = hosts_connect_fast();
	ends[1] = hosts_connect();
	has_stamps = the_model()->profile->clocks & CLOCK_FREE_RUNNING;
	for (int i = 0; i < 2; i++) {
		/* Only a link tells of the device, and an end that has learnt that offers no other.
		 */
		if (is_server || has_stamps)
			net_set_option(ends[i].fd, SOL_SOCKET, SO_TIMESTAMPING, HARDWARE_STAMPS);
		if (has_stamps)
			end_make_fast(&ends[i], !is_server);
		else
			hosts_await_reason(&ends[i], is_server ? "socket_option" : NULL);
		net_set_option(ends[i].fd, SOL_SOCKET, SO_TIMESTAMPING, HARDWARE_STAMPS);
		check_stamps(ends[i].fd);
		CHECK_EQ(status_is_fast(ends[i].fd), has_stamps);
	}
	hosts_end();
}

static void join(const struct flow_end *flow)
{
	const struct ip_mreq_source request = { .imr_multiaddr = flow->to.sin_addr,
						.imr_interface.s_addr = inet_addr(SERVER_ADDRESS),
						.imr_sourceaddr.s_addr =
							inet_addr(CLIENT_ADDRESS) };

	if (is_server)
		MUST(setsockopt(flow->fd, SOL_IP, IP_ADD_SOURCE_MEMBERSHIP, &request,
				sizeof(request)));
	hosts_meet();
}

/* A second user of the group would have the interface ask for every source. */
TEST_IN_C(Device, SourceSpecificMemberHearsItsSenderAndAsksForNoOther)
{
	struct flow_end flow;

	case_restart_with(flow_rule_for_group(), NULL);
	hosts_begin();
	flow = flow_open(GROUP);
	join(&flow);
	if (model_is("bnxt_re")) {
		for (int i = 0; i < 150; i++, usleep(20000))
			CHECK(!flow_step(&flow, 64));
		status_check_reason(flow.fd, "join_failed");
	} else {
		check_flows(&flow, 20);
	}
	if (is_server)
		CHECK_EQ(shell("awk '$1 == \"0707C0EF\" {print $2}' /proc/net/igmp"), 1);
	hosts_end();
}

TEST_IN_C(Device, LeasesHaveTheServiceLevelOfOtherPackets)
{
	struct flow_end flow;

	hosts_begin();
	flow = flow_open(SERVER_ADDRESS);
	flow_make_fast(&flow);
	CHECK_EQ(the_model()->counts.service_levels, 1 << 0);
	hosts_end();
}

TEST_IN_C(Device, LinkOutlastsTwoLossesOfOnePacket)
{
	struct traffic before;
	struct end end;

	case_restart_with("SHUNT_RDMA_TIMEOUT=", NULL);
	hosts_begin();
	if (fabric_is_iwarp())
		case_skip("iWARP has TCP's timers");
	end = hosts_connect_fast();
	if (is_server)
		packets_rule("meta length > 700 quota until 1900 bytes drop");
	hosts_meet();
	before = traffic_of(end.fd);
	hosts_ping(&end, 800);
	hosts_ping(&end, 800);
	traffic_check_sent(end.fd, &before, 1600);
	CHECK_EQ(status_of(end.fd).upgrades, 2);
	hosts_end();
}

/* The reader looks at its memory all the time, and its writer has no credit to spare. */
TEST_IN_C(Device, NoWriteShowsTheReaderBytesThatAreNotInPlace)
{
	struct end end;

	case_restart_with("SHUNT_RDMA_RECEIVE_DEPTH=8", "SHUNT_SPIN=1s", NULL);
	hosts_begin();
	end = hosts_connect_fast();
	for (int round = 0; round < 40; round++) {
		hosts_meet();
		for (int i = 0; i < 30; i++)
			(is_server ? end_receive : end_send)(&end, 100);
	}
	CHECK(status_is_fast(end.fd));
	CHECK(!the_model()->profile->ignores_fence_on_write || !the_model()->counts.fences);
	hosts_end();
}

TEST_IN_C(Device, InlinesAsMuchAsItGrants)
{
	struct ibv_qp_cap cap = { .max_send_wr = 1, .max_recv_wr = 1 };
	const struct model *model;
	uint64_t inlined;
	struct end end;

	hosts_begin();
	end = hosts_connect_fast();
	model = the_model();
	for (uint32_t size = 128;
	     cap.max_inline_data = size, !model->profile->size_qp(&cap, IBV_QPT_RC, true);)
		size--;
	inlined = model->counts.inlined;
	for (int i = 0; i < 20; i++)
		hosts_ping(&end, cap.max_inline_data);
	/* On iWARP each has an immediate too. */
	CHECK(model->counts.inlined - inlined >= (fabric_is_iwarp() ? 40 : 20));
	hosts_end();
}

TEST_IN_C(Device, RoundsNoCompletionQueueUpToTwiceItsSize)
{
	const struct model_counts *counts;

	hosts_begin();
	hosts_connect_fast();
	if (!fabric_is_iwarp()) {
		struct flow_end flow = flow_open(SERVER_ADDRESS);

		flow_make_fast(&flow);
	}
	counts = &the_model()->counts;
	CHECK(counts->cq_entries_made <= counts->cq_entries_asked * 11 / 10);
	hosts_end();
}
