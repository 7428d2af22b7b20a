/* What the library's other layers ask of the settings. */
#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "config/address.h"
#include "config/settings.h"
#include "harness/harness.h"

static void read_text(struct settings *settings, const char *text, size_t size)
{
	settings->file = strdup("/test.conf");
	settings_read_text(settings, text, size);
	settings_finish(settings);
}

static void load(const char *text)
{
	static struct settings settings;

	settings_free(&settings);
	read_text(&settings, text, strlen(text));
	CHECK_EQ(settings.mistakes, 0);
	config = settings.values;
}

static struct endpoint at(const char *address, uint16_t port)
{
	struct message why = { 0 };
	struct subnet subnet;

	CHECK(subnet_parse(&subnet, address, &why));
	subnet.base.port = htons(port);
	return subnet.base;
}

/* Of a connection from 10.0.0.1:40000 to 10.9.0.2:80. */
static struct policy policy_for(int protocol, enum role role)
{
	const struct endpoint client = at("10.0.0.1", 40000), server = at("10.9.0.2", 80);
	const struct flow flow = { role == ROLE_SERVER ? server : client,
				   role == ROLE_SERVER ? client : server };

	return config_policy(protocol, role, &flow, protocol == IPPROTO_TCP);
}

/* A letter for each view of that connection which the conditions match. */
static void check_matches(const char *conditions, const char *expected)
{
	struct message text = { 0 }, found = { 0 };

	message_add(&text, "rules = ({ %s; path = kernel; });", conditions);
	load(text.text);
	for (enum role role = ROLE_UNKNOWN; role <= ROLE_SERVER; role++)
		if (policy_for(IPPROTO_TCP, role).path == ALLOW_KERNEL)
			message_add(&found, "%c", "?cs"[role]);
	if (policy_for(IPPROTO_UDP, ROLE_CLIENT).path == ALLOW_KERNEL)
		message_add(&found, "u");
	if (strcmp(found.text, expected) != 0)
		CASE_FAIL("{ %s } matches '%s', not '%s'", conditions, found.text, expected);
}

TEST_IN_C(Rules, MatchEachCondition)
{
	check_matches("role = any", "?csu");
	check_matches("role = client", "cu");
	check_matches("role = server", "s");
	check_matches("protocol = tcp", "?cs");
	check_matches("protocol = udp", "u");
	check_matches("port = 80", "?csu");
	check_matches("port = 40000", "?");
	check_matches("port = [1-79, 81-39999]", "");
	check_matches("port = [22, 80-81]", "?csu");
	check_matches("port = 79-80", "?csu");
	check_matches("address = 10.9.0.2", "?csu");
	check_matches("address = 10.0.0.0/31", "?csu");
	check_matches("address = [10.0.0.2/31, 10.10.0.0/15, ::/0]", "");
	check_matches("address = ::ffff:10.8.0.0/111", "?csu");
	check_matches("local_address = 10.0.0.1", "?cu");
	check_matches("local_address = 10.9.0.0/16", "s");
	check_matches("remote_address = 10.9.0.2", "?cu");
	check_matches("remote_address = [10.0.0.1, ::/0]", "s");
	check_matches("local_port = 80", "s");
	check_matches("remote_port = 79-81", "?cu");
	check_matches("local_address = 10.0.0.1; remote_address = 10.0.0.1", "");
	check_matches("connected = true", "?cs");
	check_matches("connected = false", "u");
	check_matches("role = server; port = 80; address = 11.0.0.0/8", "");
	check_matches("program = [other, u?i*]", "?csu");
	check_matches("program = uni", "");
	check_matches("program = \"*/tests/unit\"", "?csu");
}

TEST_IN_C(Rules, TheFirstMatchWinsAndInheritsTheRest)
{
	struct policy policy;

	load("rules = ({ port = 81; spin = 0; },"
	     "{ port = 80; ring_size = 8K; on_fallback = log; mirror = false; },"
	     "{ port = 80; spin = forever; path = kernel; });"
	     "profile = latency; path = shm;");
	policy = policy_for(IPPROTO_TCP, ROLE_CLIENT);
	CHECK_EQ(policy.ring_size, 8192);
	CHECK_EQ(policy.on_fallback, FALLBACK_LOG);
	CHECK(!policy.mirror);
	CHECK_EQ(policy.path, ALLOW_SHM);
	CHECK_EQ(policy.spin, FOREVER);
}

TEST_IN_C(Rules, TheMirrorIsOnUnlessARuleTurnsItOff)
{
	load("rules = ({ port = 80; path = rdma; });");
	CHECK(policy_for(IPPROTO_UDP, ROLE_CLIENT).mirror);
}

static bool is_peer(const char *address)
{
	const struct endpoint endpoint = at(address, 1);

	return config_is_rdma_peer(&endpoint);
}

TEST_IN_C(Peers, AreThoseInTheList)
{
	load("");
	CHECK(!is_peer("10.1.0.1"));
	load("rdma.peers = [10.1.0.0/17, 2001:db8::/33]");
	CHECK(is_peer("10.1.127.255") && !is_peer("10.1.128.0") && !is_peer("10.0.255.255"));
	CHECK(is_peer("2001:db8:7fff::1") && !is_peer("2001:db8:8000::"));
	load("rdma.peers = 0.0.0.0/0");
	CHECK(is_peer("203.0.113.9") && !is_peer("2001:db8::1"));
}

TEST_IN_C(Peers, WithOnlyAKeyAreThoseDirectlyConnected)
{
	net_enter_namespace();
	/* Enough addresses that the kernel's answer comes in several parts. */
	CHECK_EQ(system("seq -f 'address add 10.7.%g.1/24 dev lo' 200 | ip -batch - &&"
			"ip address add 2001:db8::1/64 dev lo &&"
			"ip route add 10.8.0.0/16 via 10.7.1.2"),
		 0);
	load("");
	CHECK(!is_peer("10.7.1.2"));
	config.rdma.key_file = "/key";
	CHECK(is_peer("10.7.1.2") && is_peer("10.7.200.9") && is_peer("2001:db8::2"));
	CHECK(!is_peer("10.7.201.2") && !is_peer("10.8.0.1") && !is_peer("2001:db8:1::2"));
	CHECK(!is_peer("127.0.0.1"));
	load("rdma.peers = 10.8.0.0/16");
	config.rdma.key_file = "/key";
	CHECK(is_peer("10.8.0.1") && !is_peer("10.7.1.2"));
}

static void check_mistake(const struct settings *settings, const char *mistake)
{
	(void)settings;
	/* A bare "syntax error" would mean that libconfig was handed text that was not tidy. */
	if (strncmp(mistake, "/test.conf:", 11) != 0 || !text_is_digit(mistake[11]) ||
	    strstr(mistake, ": syntax error"))
		CASE_FAIL("a poor message: %s", mistake);
}

TEST_IN_C(ConfigText, AnyJumbleIsReadOrExplained)
{
	static const char *const pieces[] = {
		"path",	    "rules",	"rdma", "rdma.peers", "port",	  "log.file", "shm",
		"80",	    "1.5",	"K",	"::1",	      "=",	  "=",	      "=",
		":",	    ";",	";",	",",	      "{",	  "}",	      "(",
		")",	    "[",	"]",	"\"",	      "'",	  "\\",	      "\"a\"",
		"\n",	    "\r",	" ",	"#",	      "/*",	  "*/",	      "//",
		"\xff\xfe", "\xc2\xa0", "-",	"*",	      "@include", "\\x",      "true"
	};
	unsigned int seed = (unsigned int)test_number("SHUNT_TEST_SEED", 1), valid = 0;

	for (unsigned long round = test_number("SHUNT_TEST_ROUNDS", 4000); round; round--) {
		struct settings settings = { .report = check_mistake };
		struct message text = { 0 };

		message_add(&text, "%s",
			    round % 2	? "log.file = "
			    : round % 4 ? "rules = ({ port = "
					: "");
		for (int count = rand_r(&seed) % 6; count >= 0; count--)
			message_add(&text, "%s",
				    pieces[(size_t)rand_r(&seed) % ARRAY_SIZE(pieces)]);
		message_add(&text, "%s", round % 4 == 2 ? "})" : "");
		read_text(&settings, text.text, text.length);
		valid += settings.values.valid;
		settings_free(&settings);
	}
	CHECK(valid > 0);
}

TEST_IN_C(Rules, PollTheKernelOnlyIfTheyGiveASpin)
{
	load("spin = 1ms; rules = ({ port = 80; ring_size = 8K; });");
	CHECK_EQ(policy_for(IPPROTO_TCP, ROLE_CLIENT).kernel_spin, 0);
	load("rules = ({ port = 80; spin = 2ms; });");
	CHECK_EQ(policy_for(IPPROTO_UDP, ROLE_CLIENT).kernel_spin, 2 * MILLISECOND);
	load("profile = latency; rules = ({ port = 80; ring_size = 8K; });");
	CHECK_EQ(policy_for(IPPROTO_TCP, ROLE_CLIENT).kernel_spin, FOREVER);
	load("profile = latency; rules = ({ port = 80; spin = 0; });");
	CHECK_EQ(policy_for(IPPROTO_TCP, ROLE_CLIENT).kernel_spin, 0);
}
