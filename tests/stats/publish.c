/* Records written here, as the library writes them, and read back by the real shunt stat. */
#include <linux/seccomp.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/ownfd.h"
#include "base/sys.h"
#include "config/text.h"
#include "harness/harness.h"
#include "stats/layout.h"

/* Runs a command line in which $shunt is the command and $pid is this process. */
static const char *output_of(const char *command)
{
	static char text[4096];
	struct message line = { 0 };
	FILE *pipe;

	message_add(&line, "shunt='%s' pid=%d; %s", test_file("../shunt"), getpid(), command);
	pipe = popen(line.text, "r");
	CHECK(pipe);
	text[fread(text, 1, sizeof(text) - 1, pipe)] = '\0';
	if (pclose(pipe))
		CASE_FAIL("%s failed, and printed: %s", command, text);
	return text_trim(text);
}

static void check_output(const char *command, const char *expected)
{
	const char *found = output_of(command);

	if (strcmp(found, expected) != 0)
		CASE_FAIL("%s\ngave: %s\n not: %s", command, found, expected);
}

#define QUERY(filter) "\"$shunt\" stat --json $pid | jq -c '.processes[0] | " filter "'"

static struct socket_stats *open_fast(int fd, enum path path)
{
	struct socket_stats *record = stats_open(fd, IPPROTO_TCP, 0);

	store_relaxed(&record->direction[RX].path, path);
	store_relaxed(&record->direction[TX].path, path);
	stats_set_reason(record, REASON_NONE);
	return record;
}

TEST_IN_C(Stats, EachCounterArrivesInEachFormat)
{
	struct socket_stats *record = open_fast(900, PATH_RDMA);

	for (uint64_t i = RX; i <= TX; i++) {
		stats_add(&record->direction[i].kernel_bytes, 10 * i + 1);
		stats_add(&record->direction[i].kernel_calls, 10 * i + 2);
		stats_add(&record->direction[i].fast_bytes, 3072 + i * (5 << 20));
		stats_add(&record->direction[i].fast_calls, 10 * i + 4);
		stats_add(&record->direction[i].stalls, 10 * i + 5);
		stats_add(&record->direction[i].spins, 10 * i + 6);
		stats_add(&record->direction[i].sleeps, 10 * i + 7);
	}
	check_output("\"$shunt\" stat $pid | awk '$3 == 900' | tr -s ' ' | cut -d- -f3-",
		     "rdma - 3.0K 1 5.0M 11 18 14 15 5 22 24 0");
	check_output(
		QUERY(".sockets[0] | [.path, .reason, .rx_bytes, .tx_messages, .stalls, .drops]"),
		"[\"rdma\",null,{\"kernel\":1,\"shm\":0,\"rdma\":3072},"
		"{\"kernel\":12,\"shm\":0,\"rdma\":14},15,5]");
	store_relaxed(&record->direction[RX].path, PATH_KERNEL);
	store_relaxed(&record->direction[TX].path, PATH_KERNEL);
	stats_set_reason(record, REASON_READER_AWAY);
	stats_set_reason(record, REASON_READER_AWAY);
	check_output(QUERY("[.fallbacks, .sockets[0].remedy]"),
		     "[{\"reader_away\":1},\"raise ring_size or stream.stall\"]");
	stats_close(record);
	check_output(
		"\"$shunt\" stat --prometheus $pid | grep -v -e '^#' -e ' 0$' |"
		"sed 's/^shunt_//; s/pid=[^,]*,program=\"[^\"]*\",\\?//' | tr -d '\"' | xargs",
		"closed_sockets_total{} 1 bytes_total{direction=rx,path=kernel} 1 "
		"bytes_total{direction=rx,path=rdma} 3072 bytes_total{direction=tx,path=kernel} 11 "
		"bytes_total{direction=tx,path=rdma} 5245952 "
		"messages_total{direction=rx,path=kernel} 2 "
		"messages_total{direction=rx,path=rdma} 4 messages_total{direction=tx,path=kernel} "
		"12 "
		"messages_total{direction=tx,path=rdma} 14 stalls_total{} 15 drops_total{} 5 "
		"spins_total{} 22 sleeps_total{} 24 fallbacks_total{reason=reader_away} 1");
	CHECK(stats_open(901, IPPROTO_UDP, 0) == record);
	check_output(QUERY(".sockets[] | [.protocol, .reason, .rx_bytes.rdma, .sleeps]"),
		     "[\"udp\",\"young\",0,0]");
}

TEST_IN_C(Stats, KeepTheLastChangesOfPathUntilTheSocketCloses)
{
	struct socket_stats *record = stats_open(900, IPPROTO_TCP, 0);

	for (enum reason cause = REASON_YOUNG; cause <= REASON_DISABLED; cause++) {
		stats_set_path(record, TX, PATH_RDMA, cause);
		stats_set_path(record, TX, PATH_KERNEL, cause);
		stats_set_path(record, TX, PATH_KERNEL, REASON_PROTOCOL);
	}
	check_output(QUERY(".sockets[0].history | [length, (.[0, 1, -1] | .path, .reason)]"),
		     "[12,\"rdma\",null,\"kernel\",\"switching\",\"kernel\",\"disabled\"]");
	stats_close(record);
	CHECK(stats_open(900, IPPROTO_TCP, 0) == record);
	check_output(QUERY(".sockets[0].history"), "[]");
}

TEST_IN_C(Stats, GrowPastOneChunk)
{
	for (int i = 0; i < 10000; i++)
		stats_add(&open_fast(1000 + i, PATH_SHM)->direction[TX].fast_bytes, 1);
	check_output(QUERY("[(.sockets | length), .totals.tx_bytes.shm]"), "[10000,10000]");
}

TEST_IN_C(Stats, MakeNoSystemCallOnceStarted)
{
	const pid_t child = MUST(fork());

	if (!child) {
		stats_close(stats_open(3, IPPROTO_TCP, 0));
		/* From here on, any call but read, write and exit kills the process. */
		if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_STRICT))
			case_skip("already under a seccomp filter");
		for (int i = 0; i < 5000; i++)
			stats_close(open_fast(3, PATH_SHM));
		sys_call(SYS_exit, stats_is_switched(STATS_DISABLED));
	}
	const int status = child_wait(child);

	if (status == CASE_SKIPPED)
		case_skip("strict seccomp is not to be had");
	CHECK_EQ(status, 0);
}

TEST_IN_C(Stats, SurviveAFileSizeLimit)
{
	struct rlimit limit, small;

	MUST(getrlimit(RLIMIT_FSIZE, &limit));
	small = (struct rlimit){ 0, limit.rlim_max };
	MUST(setrlimit(RLIMIT_FSIZE, &small));
	CHECK(stats_open(3, IPPROTO_TCP, 0) == &stats_unlisted);
	stats_set_reason(&stats_unlisted, REASON_RULE);
	stats_close(&stats_unlisted);
	stats_forget();

	small.rlim_cur = STATS_HEADER_SIZE + STATS_CHUNK_SIZE;
	MUST(setrlimit(RLIMIT_FSIZE, &small));
	for (int i = 0; i < STATS_CHUNK_SLOTS + 2; i++)
		CHECK_EQ(stats_open(1000 + i, IPPROTO_TCP, 0) == &stats_unlisted,
			 i >= STATS_CHUNK_SLOTS);
	MUST(setrlimit(RLIMIT_FSIZE, &limit));
	check_output(QUERY(".uncounted_sockets"), "2");
}

static void *churn(void *stop)
{
	while (!load_relaxed((_Atomic bool *)stop)) {
		struct socket_stats *record = open_fast(900, PATH_SHM);

		stats_add(&record->direction[TX].fast_bytes, 1000000);
		stats_close(record);
		/* Still several times faster than the kernel can make a connection. */
		for (const uint64_t end = clock_now() + 2 * MICROSECOND; clock_now() < end;)
			continue;
	}
	return NULL;
}

TEST_IN_C(Stats, CountEachSocketOnceWhileTheyComeAndGo)
{
	_Atomic bool stop = false;
	pthread_t thread;

	stats_close(stats_open(3, IPPROTO_TCP, 0));
	CHECK_EQ(pthread_create(&thread, NULL, churn, &stop), 0);
	check_output(
		"\"$shunt\" stat --json --interval 1ms --count 300 $pid | jq -c '.processes[0] |"
		"select(.totals.tx_bytes.shm != 1e6 * (.closed_sockets - 1) +"
		"([.sockets[].tx_bytes.shm] | add // 0))' | head -1",
		"");
	store_relaxed(&stop, true);
	CHECK_EQ(pthread_join(thread, NULL), 0);
}

#define SERIES(flags, pattern)                                                \
	"\"$shunt\" stat --prometheus " flags " $pid | grep '^shunt_" pattern \
	"' | grep -v ' 0$' |"                                                 \
	"sed 's/^[^{]*{pid=[^,]*,program=\"[^\"]*\",//; s/,direction.*}/}/' | tr -d '\"' | xargs"

static struct socket_stats *send_to_port(uint16_t port, uint64_t bytes)
{
	struct socket_stats *record = stats_open(900, IPPROTO_TCP, htons(port));

	stats_add(&record->direction[TX].kernel_bytes, bytes);
	return record;
}

TEST_IN_C(Stats, APortKeepsItsCountsWhenItsSlotsGoToAnother)
{
	struct socket_stats *records[200];

	for (uint16_t port = 1; port <= 3; port++) {
		for (size_t i = 0; i < ARRAY_SIZE(records); i++)
			records[i] = send_to_port(port, port);
		for (size_t i = 0; i < ARRAY_SIZE(records); i++)
			stats_close(records[i]);
	}
	check_output(SERIES("--by-port", "port_bytes"),
		     "protocol=tcp,port=1} 200 protocol=tcp,port=2} 400 protocol=tcp,port=3} 600");
	check_output(SERIES("--by-port --limit 1", "port_bytes"),
		     "protocol=tcp,port=1} 200 protocol=tcp,port=other} 1000");
	CHECK(((struct stats_header *)sys_map(STATS_HEADER_SIZE, ownfd_next(0)))->slot_count < 300);
}

TEST_IN_C(Stats, LabelsBeyondTheTableAreSummedAsOne)
{
	struct stats_label group = {
		{ [10] = 255, 255, 239 }, htons(1), IPPROTO_UDP, LABEL_ONE_GROUP
	};

	for (uint16_t port = 1; port <= 1000; port++)
		stats_close(send_to_port(port, 1));
	for (; group.group[15] < 5; group.group[15]++) {
		struct socket_stats *record = stats_open(901, IPPROTO_UDP, 0);

		stats_add(&record->direction[RX].kernel_bytes, 7);
		stats_relabel(record, &group);
	}
	check_output(SERIES("--by-port --limit 128", "port_bytes.*other"),
		     "protocol=tcp,port=other} 876 protocol=udp,port=other} 35");
	check_output(SERIES("--by-group", "group_bytes"), "group=other,port=other} 35");
}

static void *change_labels(void *stop)
{
	struct socket_stats *record = send_to_port(1, 0);

	for (uint16_t port = 1; !load_relaxed((_Atomic bool *)stop); port ^= 3) {
		stats_relabel(record, &(struct stats_label){ .port = htons(port),
							     .protocol = IPPROTO_TCP });
		stats_add(&record->direction[TX].kernel_bytes, 1);
		stats_close(send_to_port(port, 1));
		usleep(20);
	}
	return NULL;
}

TEST_IN_C(Stats, APortsCountsNeverRunBackwards)
{
	_Atomic bool stop = false;
	pthread_t thread;

	stats_close(send_to_port(1, 1));
	CHECK_EQ(pthread_create(&thread, NULL, change_labels, &stop), 0);
	check_output("for i in $(seq 200); do \"$shunt\" stat -P --by-port $pid; done | awk '"
		     "/^shunt_port_bytes.*tx.*kernel/ { if ($2 < last[$1]) print; last[$1] = $2 }"
		     "END { for (name in last) count += last[name] > 1; print count }'",
		     "2");
	store_relaxed(&stop, true);
	CHECK_EQ(pthread_join(thread, NULL), 0);
}

TEST_IN_C(Stats, AChildHasItsOwnAndInheritsDisable)
{
	pid_t child;

	stats_open(900, IPPROTO_TCP, 0);
	CHECK(!stats_is_switched(STATS_DISABLED));
	check_output("\"$shunt\" disable $pid; " QUERY(".disabled"), "true");
	CHECK(stats_is_switched(STATS_DISABLED));
	child = MUST(fork());
	if (!child) {
		check_output("! \"$shunt\" enable $pid 2>/dev/null", "");
		ownfd_close_all();
		stats_forget();
		CHECK(stats_is_switched(STATS_DISABLED));
		stats_open(901, IPPROTO_TCP, 0);
		check_output(QUERY("[.disabled, .sockets[].fd]"), "[true,901]");
		check_output("\"$shunt\" enable $pid", "");
		_exit(stats_is_switched(STATS_DISABLED));
	}
	CHECK_EQ(child_wait(child), 0);
	check_output(QUERY("[.disabled, .sockets[].fd]"), "[true,900]");
}

TEST_IN_C(Stats, AProgramsNameStaysText)
{
	stats_open(900, IPPROTO_TCP, 0);
	MUST(prctl(PR_SET_NAME, "a\"\\\n\033[1m\xff\xc3\xa9}\xe2\x82"));
	check_output(QUERY(".program"),
		     "\"a\\\"\\\\\\n\\u001b[1m\xef\xbf\xbd\xc3\xa9}\xef\xbf\xbd\xef\xbf\xbd\"");
	check_output("\"$shunt\" stat $pid | awk '$3 == 900 {print $2}'",
		     "a\"\\\\x0a\\x1b[1m\\xff\xc3\xa9}\\xe2\\x82");
	check_output("\"$shunt\" stat --prometheus $pid | promtool check metrics 2>&1", "");
}

TEST_IN_C(Stats, GarbageInThemHarmsNeitherSide)
{
	struct socket_stats *record = stats_open(900, IPPROTO_TCP, 0);
	struct stats_header *header = sys_map(STATS_HEADER_SIZE + STATS_CHUNK_SIZE, ownfd_next(0));
	uint8_t *slots = (uint8_t *)header + STATS_HEADER_SIZE;
	unsigned int seed = 1;

	stats_close(record);
	for (size_t i = 0; i < STATS_CHUNK_SIZE; i++)
		slots[i] = (uint8_t)rand_r(&seed);
	store_relaxed(&header->slot_count, UINT32_MAX);
	store_relaxed(&header->last_label, UINT32_MAX);
	memcpy(header->labels, slots, sizeof(header->labels));
	check_output(
		"\"$shunt\" stat --history $pid >/dev/null && " QUERY(".sockets | length < 2000"),
		"true");
	check_output("\"$shunt\" stat -P --by-port --by-group $pid | promtool check metrics 2>&1",
		     "");
	for (int i = 0; i < 100; i++)
		CHECK(stats_open(i, IPPROTO_TCP, 0) != &stats_unlisted);

	header->version++;
	CHECK(strstr(output_of("! \"$shunt\" stat $pid 2>&1"), "another version of Shunt"));
}

TEST_IN_C(Stats, AMemfdThatCouldShrinkIsNotMapped)
{
	const struct stats_header header = { STATS_MAGIC, STATS_VERSION, sizeof(struct stats_slot),
					     .pid = getpid() };
	const int fd = MUST(memfd_create(STATS_MEMFD_NAME, MFD_CLOEXEC | MFD_ALLOW_SEALING));

	MUST(write(fd, &header, sizeof(header)));
	MUST(ftruncate(fd, STATS_HEADER_SIZE));
	CHECK(strstr(output_of("! \"$shunt\" stat $pid 2>&1"), "does not run Shunt"));
	MUST(fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK));
	check_output(QUERY(".sockets"), "[]");
}
