/* What a link is made of, what the options change, and that all of it is given back. */
#include <dirent.h>
#include <dlfcn.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/at_fork.h"
#include "base/ownfd.h"
#include "base/thread.h"
#include "transport/rdma/pair.h"
#include "transport/rdma/transport.h"

static struct ibv_qp_attr query_qp(const struct side *side, struct ibv_qp_cap *cap)
{
	void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD);
	__typeof__(ibv_query_qp) *query = (__typeof__(query))dlsym(library, "ibv_query_qp");
	struct ibv_qp_init_attr initial = { 0 };
	struct ibv_qp_attr attributes = { 0 };

	CHECK_EQ(query(side_rc(side)->queues.qp.handle, &attributes,
		       IBV_QP_CAP | IBV_QP_AV | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT, &initial),
		 0);
	*cap = attributes.cap;
	return attributes;
}

static size_t count_mappings(const char *name)
{
	FILE *file = fopen("/proc/self/maps", "re");
	char line[512];
	size_t count = 0;

	CHECK(file);
	while (fgets(line, sizeof(line), file))
		count += strstr(line, name) != NULL;
	fclose(file);
	return count;
}

TEST_IN_C(RcResources, OptionsReachTheQueuePair)
{
	struct pair pair;

	settings_load_once();
	config.rdma.send_depth = 256;
	config.rdma.receive_depth = 512;
	config.rdma.ack_timeout = 17;
	config.rdma.retries = 5;
	config.policy.ring_size = 8192;
	pair_link(&pair);
	pair_check_works(&pair);
	for (int i = 0; i < 2; i++) {
		const struct side *side = i ? &pair.dialler : &pair.listener;
		struct ibv_qp_cap cap;
		const struct ibv_qp_attr attributes = query_qp(side, &cap);

		CHECK(cap.max_send_wr >= 255 && cap.max_send_wr < 512 && cap.max_recv_wr >= 512);
		CHECK_EQ(side->link->rx.size, 8192);
		/* iWARP has TCP's timers. */
		if (side_rc(side)->queues.iwarp)
			continue;
		CHECK_EQ(attributes.timeout, 17);
		CHECK_EQ(attributes.retry_cnt, 5);
	}
}

static __typeof__(ibv_modify_qp) *real_modify_qp;
static int service_level_seen = -1;

static int watch_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask)
{
	if (mask & IBV_QP_AV)
		service_level_seen = attributes->ah_attr.sl;
	return real_modify_qp(qp, attributes, mask);
}

/* Soft-RoCE takes a service level and forgets it, so look at what it is given. */
TEST_IN_C(RcResources, ServiceLevelGoesIntoTheAddress)
{
	struct pair pair;

	pair_link(&pair);
	real_modify_qp = verbs.modify_qp;
	verbs.modify_qp = watch_modify_qp;
	config.rdma.service_level = 3;
	pair_link(&pair);
	pair_check_works(&pair);
	CHECK_EQ(service_level_seen, side_rc(&pair.dialler)->queues.iwarp ? -1 : 3);
}

TEST_IN_C(RcResources, InlineSizeIsCutToWhatTheDeviceAllows)
{
	static const uint32_t sizes[] = { 0, 64, 1024 };
	struct ibv_qp_cap cap;
	struct pair pair;

	settings_load_once();
	for (size_t i = 0; i < ARRAY_SIZE(sizes); i++) {
		uint32_t used;

		config.rdma.inline_size = sizes[i];
		pair_link(&pair);
		pair_check_works(&pair);
		query_qp(&pair.dialler, &cap);
		used = side_rc(&pair.dialler)->queues.qp.inline_size;
		CHECK(used >= min_u64(sizes[i], 64) && used <= cap.max_inline_data);
		CHECK(sizes[i] ? used < 1024 : !used);
	}
}

TEST_IN_C(RcResources, OnlyTheNamedDeviceIsUsed)
{
	static char name[IBV_SYSFS_NAME_MAX];
	DIR *folder = opendir("/sys/class/infiniband");
	struct pair pair;

	CHECK(folder);
	for (const struct dirent *entry; (entry = readdir(folder));)
		if (entry->d_name[0] != '.')
			snprintf(name, sizeof(name), "%.63s", entry->d_name);
	closedir(folder);
	pair_connect(&pair);
	config.rdma.device = "another";
	side_offer(&pair.dialler);
	CHECK_EQ(side_collect(&pair.dialler), REASON_OTHER_DEVICE);
	config.rdma.device = name;
	pair_offer(&pair);
}

static void check_own_thread(const char *task, const char *name_line)
{
	char path[64], text[4096] = "";
	FILE *file;

	snprintf(path, sizeof(path), "/proc/self/task/%.16s/status", task);
	file = fopen(path, "re");
	CHECK(file && fread(text, 1, sizeof(text) - 1, file));
	fclose(file);
	CHECK(strstr(text, name_line));
	CHECK(strstr(text, "SigBlk:\tfffffffe7ffbfeff\n"));
	snprintf(path, sizeof(path), "Cpus_allowed_list:\t%d\n", config.rdma.thread_cpu);
	CHECK(strstr(text, path));
}

TEST_IN_C(RcResources, WorkerBlocksSignalsAndKeepsToItsCpu)
{
	DIR *folder;
	struct pair pair;

	settings_load_once();
	config.rdma.thread_cpu = (int)sysconf(_SC_NPROCESSORS_ONLN) - 1;
	pair_link(&pair);
	CHECK_EQ(folder_size("/proc/self/task"), 3);
	folder = opendir("/proc/self/task");
	/* The two dots and the main thread come first, and then the others by age. */
	CHECK(folder && readdir(folder) && readdir(folder) && readdir(folder));
	check_own_thread(readdir(folder)->d_name, "Name:\tshunt-rdma\n");
	check_own_thread(readdir(folder)->d_name, "Name:\tshunt-annex\n");
	closedir(folder);
}

TEST_IN_C(RcResources, SmallSendIsOneWorkRequest)
{
	struct pair pair;
	const struct side *a = &pair.dialler, *b = &pair.listener;
	uint64_t probes;
	uint32_t posted;

	pair_link(&pair);
	pair_check_works(&pair);
	posted = side_rc(a)->sending.posted;
	probes = side_rc(a)->sending.probes_posted;
	for (uint64_t i = 1; i <= 500; i++) {
		CHECK_EQ(side_send(a, 64), 0);
		side_receive_to(b, 1000 + i * 64);
		CHECK_EQ(side_send(b, 64), 0);
		side_receive_to(a, 1000 + i * 64);
	}
	/* Probes go by the clock, and not by the traffic. iWARP needs a write and a send. */
	probes = side_rc(a)->sending.probes_posted - probes;
	CHECK_EQ(side_rc(a)->sending.posted - posted - probes,
		 side_rc(a)->queues.iwarp ? 1000 : 500);
}

TEST_IN_C(RcResources, SendsThatFindTheQueueFullAreMerged)
{
	struct pair pair;
	struct rc *writer;
	uint32_t depth, posted;

	pair_link(&pair);
	pair_check_works(&pair);
	writer = side_rc(&pair.dialler);
	lock_take(&writer->lock);
	depth = writer->queues.send_depth;
	writer->queues.send_depth = 0;
	rc_end_shortcuts(writer);
	posted = writer->sending.posted;
	lock_drop(&writer->lock);
	for (int i = 0; i < 200; i++)
		CHECK_EQ(side_send(&pair.dialler, 10), 0);
	lock_take(&writer->lock);
	writer->queues.send_depth = depth;
	rc_advance(writer);
	/* One write, with its immediate on iWARP, and perhaps a probe. */
	CHECK(writer->sending.posted - posted <= 3);
	lock_drop(&writer->lock);
	side_receive_to(&pair.listener, 3000);
}

TEST_IN_C(RcResources, IdleLinkGivesWayAtTheCap)
{
	struct pair idle, busy;

	settings_load_once();
	config.rdma.max_links = 2;
	pair_link(&idle);
	pair_check_works(&idle);
	CHECK_EQ(side_send(&idle.dialler, 500), 0);
	AWAIT(side_rc(&idle.listener)->idle_ticks > 15);
	pair_link(&busy);
	pair_check_works(&busy);
	AWAIT(idle.dialler.link->ended && idle.listener.link->ended);
	CHECK(idle.dialler.link->ended == REASON_IDLE || idle.listener.link->ended == REASON_IDLE);
	CHECK(!idle.dialler.link->tx_unsettled && !idle.listener.link->rx_unsettled);
	CHECK_EQ(side_drain(&idle.listener), 500);
}

static void set_limit(int resource, rlim_t value)
{
	const struct rlimit limit = { value, value };

	MUST(setrlimit((__rlimit_resource_t)resource, &limit));
}

TEST_IN_C(RcResources, NoThreadIsAReason)
{
	struct pair pair;

	pair_connect(&pair);
	set_limit(RLIMIT_NPROC, 0);
	MUST(setuid(NOBODY));
	CHECK_EQ(side_try_offer(&pair.dialler), REASON_NO_THREAD);
	CHECK_EQ(ownfd_next(0), -1);
}

TEST_IN_C(RcResources, NoLockedMemoryIsAReason)
{
	struct pair pair;

	pair_connect(&pair);
	config.policy.ring_size = 1024 * 1024;
	set_limit(RLIMIT_MEMLOCK, 1024 * 1024);
	MUST(setuid(NOBODY));
	side_offer(&pair.listener);
	side_offer(&pair.dialler);
	CHECK_EQ(side_collect(&pair.listener), REASON_NO_LOCKED_MEMORY);
	CHECK_EQ(side_collect(&pair.dialler), REASON_PEER_SHORTAGE);
}

TEST_IN_C(RcResources, NoAddressSpaceIsAReason)
{
	struct pair first, second;

	pair_link(&first);
	pair_connect(&second);
	config.policy.ring_size = 64 * 1024 * 1024;
	set_limit(RLIMIT_AS, (rlim_t)process_status("VmSize") * 1024 + config.policy.ring_size);
	side_offer(&second.listener);
	side_offer(&second.dialler);
	CHECK_EQ(side_collect(&second.listener), REASON_NO_MEMORY);
	CHECK_EQ(side_collect(&second.dialler), REASON_PEER_SHORTAGE);
}

static int refuse_to_modify(struct ibv_qp *qp, struct ibv_qp_attr *attributes, int mask)
{
	(void)qp, (void)attributes, (void)mask;
	return ENOMEM;
}

static int refuse_to_destroy(struct ibv_qp *qp)
{
	(void)qp;
	return ENOMEM;
}

TEST_IN_C(RcResources, QpThatOutlivesItsLinkHarmsNoOther)
{
	struct ibv_qp_attr failed = { .qp_state = IBV_QPS_ERR };
	struct verbs_calls real;
	struct pair pair, other;
	struct ibv_qp *qp;
	void *memory;

	pair_link(&pair);
	pair_link(&other);
	qp = side_rc(&pair.listener)->queues.qp.handle;
	memory = pair.listener.link->mapping;
	real = verbs;
	verbs.modify_qp = refuse_to_modify;
	verbs.destroy_qp = refuse_to_destroy;
	side_close(&pair.listener);
	AWAIT(msync(memory, 1, MS_ASYNC));
	verbs = real;
	/* Flushes its receives into the queue that the others share. */
	CHECK_EQ(verbs.modify_qp(qp, &failed, IBV_QP_STATE), 0);
	pair_check_works(&other);
}

TEST_IN_C(RcResources, NoDescriptorsIsAReason)
{
	struct pair pair;
	enum reason reason;

	pair_connect(&pair);
	set_limit(RLIMIT_NOFILE, 16);
	reason = side_try_offer(&pair.dialler);
	CHECK_EQ(reason == REASON_OFFERED ? side_collect(&pair.dialler) : reason,
		 REASON_NO_DESCRIPTORS);
}

static bool catches_signals(void)
{
	struct sigaction action;

	MUST(sigaction(SIGTERM, NULL, &action));
	return action.sa_handler != SIG_DFL;
}

TEST_IN_C(RcResources, EverythingIsGivenBackWhenIdle)
{
	struct pair pair;
	size_t descriptors;

	pair_connect(&pair);
	/* The reactor's own descriptor stays. */
	reactor_sleep_begin();
	reactor_sleep_end();
	descriptors = folder_size("/proc/self/fd");
	for (int turn = 0; turn < 2; turn++) {
		pair_offer(&pair);
		CHECK(process_status("VmPin") > 0 && catches_signals());
		side_close(&pair.dialler);
		side_close(&pair.listener);
		AWAIT(process_status("VmPin") == 0);
	}
	AWAIT(folder_size("/proc/self/task") == 1);
	CHECK(!catches_signals());
	CHECK_EQ(folder_size("/proc/self/fd"), descriptors);
	CHECK_EQ(count_mappings("/dev/infiniband/") + count_mappings("/dev/zero"), 0);
	pair_offer(&pair);
	pair_check_works(&pair);
}

TEST_IN_C(RcResources, WorksAgainAfterAChangeOfUser)
{
	struct pair pair;

	pair_link(&pair);
	rdma_transport.suspend();
	CHECK_EQ(folder_size("/proc/self/task"), 1);
	MUST(setuid(NOBODY));
	rdma_transport.resume();
	pair_link(&pair);
	pair_check_works(&pair);
}

TEST_IN_C(RcResources, ForkedChildHoldsNothingOfTheParentsAndMakesItsOwn)
{
	struct pair pair, own;
	pid_t child;

	pair_link(&pair);
	pair_check_works(&pair);
	child = MUST(fork());
	if (!child) {
		process_id = getpid();
		ownfd_close_all();
		at_fork_run();
		CHECK(!catches_signals());
		CHECK_EQ(count_mappings("/dev/infiniband/"), 0);
		pattern_check(pair.listener.link->rx.data, 1000, pair.dialler.seed, 0);
		pair_link(&own);
		pair_check_works(&own);
		_exit(0);
	}
	CHECK_EQ(child_wait(child), 0);
	pair_check_works(&pair);
}

TEST_IN_C(RcResources, WorkerDoesNotKeepAProcessAliveByItself)
{
	static struct pair pair;
	const pid_t child = MUST(fork());

	if (!child) {
		pair_link(&pair);
		pthread_exit(NULL);
	}
	CHECK_EQ(child_wait(child), 0);
}
