/* shunt config import. What VMA would do is taken from its source. */
#include "cli/shell.h"

namespace
{

class Import : public Network
{
protected:
	/* Imports the text into x.conf, which must be valid, and returns what was printed. */
	Output import(const std::string &text, const std::string &variables = "") const
	{
		write("in", text);
		const Output output = run(variables + " shunt config import in | tee x.conf");

		EXPECT_EQ(output.status, 0) << text << output.err;
		ok("shunt config check x.conf");
		return output;
	}

	/* The options that the text sets, as NAME=VALUE with spaces between. */
	std::string options(const std::string &text, const std::string &variables = "") const
	{
		import(text, variables);
		return ok(R"(shunt config show x.conf | sed '/^rules/,$d' |
			sed -n 's/^ *\([a-z_]*\) = \(.*\); *# .*x.conf:[0-9]*$/\1=\2/p' | tr -d '"' |
			paste -sd ' ' | tr -d '\n')");
	}

	std::string rules(const std::string &text, const std::string &variables = "") const
	{
		import(text, variables);
		return ok("values x.conf | sed '1,/^rules/d; $d; s/^ *//; s/,$//'");
	}

	/* What becomes of a real flow under x.conf; tests/cli/flow.c has the words. */
	std::string flow(const std::string &kind, const std::string &to = "127.0.0.3:5000") const
	{
		return ok("shunt run -c x.conf flow " + kind + " 127.0.0.2:6000 " + to +
			  " | tr -d '\\n'");
	}
};

constexpr char vma[] = R"(# a comment
application-id feed *
use vma tcp_client 192.168.1.0/24:*:*:*
use vma udp_receiver 239.1.0.0/16:5000-5010  # prices
application-id a"b,c *
use os tcp_server 0.0.0.0:5001
use os udp_sender [2001:db8::1]:9
application-id * *
use os udp_connect *:53
use os tcp_client *:0-1023:10.0.0.1:4000
)";

TEST_F(Import, TurnsStatementsIntoRules)
{
	EXPECT_EQ(
		rules(vma),
		R"({ program = "feed"; role = "client"; protocol = "tcp"; remote_address = "192.168.1.0/24"; path = "auto"; }
{ program = "feed"; role = "server"; protocol = "udp"; port = "5000-5010"; local_address = "239.1.0.0/16"; path = "rdma"; }
{ program = "feed"; }
{ program = "a\"b?c"; role = "server"; protocol = "tcp"; port = 5001; path = "kernel"; }
{ program = "a\"b?c"; role = "client"; protocol = "udp"; port = 9; remote_address = "2001:db8::1"; path = "kernel"; }
{ program = "a\"b?c"; }
{ protocol = "udp"; remote_port = 53; connected = true; path = "kernel"; }
{ role = "client"; protocol = "tcp"; port = "1-1023"; local_address = "10.0.0.1"; local_port = 4000; path = "kernel"; }
)");
}

TEST_F(Import, ReadsFilesAsPeopleSaveThem)
{
	const std::string expected = rules(vma);

	ok(R"(sed -i 's/^use [^ ]* [^ ]*/\U&/; s/ /\t /g; s/$/\r/; 1s/^/\xef\xbb\xbf/' in
	      truncate -s -2 in)");
	EXPECT_EQ(rules(read("in")), expected);
	EXPECT_EQ(rules("use xlio \\\n  tcp_server *:1"), rules("use vma tcp_server *:1"));
}

TEST_F(Import, UseVmaUdpConnectLeavesASocketToTheOtherRules)
{
	import("use vma udp_connect *:*\nuse os udp_sender *:5000\n");
	EXPECT_EQ(flow("udp"), "sender");
	EXPECT_EQ(flow("connected"), "sender");
	EXPECT_EQ(flow("connected", "127.0.0.3:5001"), "shm");
}

TEST_F(Import, UseOsUdpConnectTakesOnlyConnectedSocketsButBothWays)
{
	import("use vma udp_sender *:*\nuse os udp_connect *:5000\n");
	EXPECT_EQ(flow("udp"), "shm");
	EXPECT_EQ(flow("connected"), "sender");
	import("use vma udp_receiver *:*\nuse os udp_connect 127.0.0.2:6000:*:5000\n");
	EXPECT_EQ(flow("replies"), "receiver");
	EXPECT_EQ(flow("replies", "127.0.0.3:5001"), "shm");
}

TEST_F(Import, UseVmaUdpConnectExemptsFromLaterOnesOnly)
{
	import("use os udp_sender 127.0.0.0/8:5000\nuse os udp_receiver *:5002\n"
	       "use vma udp_connect 127.0.0.2/31:*\nuse os udp_connect *:*\n");
	EXPECT_EQ(flow("connected", "127.0.0.3:5001"), "shm");
	EXPECT_EQ(flow("connected", "127.0.0.3:5000"), "sender");
	EXPECT_EQ(flow("connected", "127.0.0.4:5001"), "sender");
	EXPECT_EQ(flow("replies", "127.0.0.3:5001"), "shm");
	EXPECT_EQ(flow("replies", "127.0.0.3:5002"), "receiver");
}

TEST_F(Import, EachRoleMatchesItsOwnEnd)
{
	const char *const cases[][3] = {
		{ "tcp_client 127.0.0.2:*", "tcp", "shm" },
		{ "tcp_client 127.0.0.3:*", "tcp", "sender" },
		{ "tcp_client *:5000:127.0.0.2:6000", "tcp", "sender" },
		{ "tcp_client *:5000:127.0.0.3:*", "tcp", "shm" },
		{ "tcp_client *:*:*:5000", "tcp", "shm" },
		{ "tcp_server 127.0.0.2:*", "tcp", "shm" },
		{ "tcp_server 127.0.0.3:5000", "tcp", "receiver" },
		/* VMA reads a second end here, and never looks at it. */
		{ "tcp_server *:5000:10.0.0.1:1", "tcp", "receiver" },
		{ "udp_sender 127.0.0.2:*", "udp", "shm" },
		{ "udp_sender 127.0.0.3:*", "udp", "sender" },
		{ "udp_receiver 127.0.0.2:*", "udp", "shm" },
		{ "udp_receiver 127.0.0.3:*", "udp", "receiver" },
		/* It compares the addresses of the interfaces, so this never matches. */
		{ "udp_receiver 0.0.0.0:5000", "udp", "shm" },
	};

	for (const auto &[rule, kind, result] : cases) {
		import(std::string("use os ") + rule);
		EXPECT_EQ(flow(kind), result) << rule;
	}
}

TEST_F(Import, OnlyAProgramsFirstSectionCounts)
{
	import("application-id fl* *\nuse os tcp_client *:1\napplication-id * *\nuse os tcp_client "
	       "*:*\n");
	EXPECT_EQ(flow("tcp"), "shm");
	import("application-id other *\napplication-id * *\nuse os tcp_client *:*\n");
	EXPECT_EQ(flow("tcp"), "sender");
	/* As when a section is added to the file that VMA installs. */
	EXPECT_TRUE(has(import("application-id * *\nuse os udp_connect *:53\n"
			       "application-id flow *\nuse os tcp_client *:*\n")
				.out,
			{ "line 4: use os tcp_client", "VMA never gets here", "line 1" }));
	EXPECT_EQ(flow("tcp"), "shm");
}

TEST_F(Import, ASectionThatIsOpenedAgainGoesOn)
{
	import("application-id flow *\napplication-id * *\nuse vma tcp_client *:*\n"
	       "application-id flow *\nuse os tcp_client *:*\n");
	EXPECT_EQ(flow("tcp"), "sender");
}

TEST_F(Import, TheApplicationIdChoosesSections)
{
	const std::string text = "application-id * B1\nuse os tcp_server *:1\n";

	EXPECT_EQ(rules(text), "");
	EXPECT_TRUE(has(import(text).out, { "line 2: use os", "VMA_APPLICATION_ID" }));
	EXPECT_EQ(rules(text, "VMA_APPLICATION_ID=B2"), "");
	for (const char *variable :
	     { "VMA_APPLICATION_ID=B1", "XLIO_APPLICATION_ID=B1", "VMA_APPLICATION_ID='*'" })
		EXPECT_TRUE(has(rules(text, variable), { "port = 1;" })) << variable;
	write("start.sh", "VMA_APPLICATION_ID=B1 VMA_CONFIG_FILE=/etc/in feed\n");
	EXPECT_TRUE(has(ok("shunt config import in start.sh"), { "port = 1;", "# in:2" }));
}

TEST_F(Import, ConvertsVariablesOfBothLibraries)
{
	const char *const cases[][2] = {
		{ "SPEC=ultra_latency", "profile=latency" },
		{ "RX_POLL=-1", "spin=forever" },
		{ "RX_POLL=0", "spin=0" },
		{ "SELECT_POLL=100000", "spin=100ms" },
		{ "SELECT_POLL_OS_RATIO=100", "kernel_interval=100us" },
		{ "SELECT_SKIP_OS=20", "kernel_interval=20us" },
		{ "OFFLOADED_SOCKETS=0", "path=kernel" },
		{ "OFFLOADED_SOCKETS=1", "path=auto" },
		{ "EXCEPTION_HANDLING=-1", "on_fallback=nothing" },
		{ "EXCEPTION_HANDLING=3", "on_fallback=log" },
		{ "TX_MAX_INLINE=204", "inline_size=204" },
		{ "TX_WRE=3000", "send_depth=2048" },
		{ "TX_WRE=0", "send_depth=16" },
		{ "RX_WRE=16000", "receive_depth=4096 datagram_depth=16000" },
		{ "TX_BUFS=512", "ring_size=256K" },
		{ "RX_BUFS=800000", "ring_size=4M" },
		{ "MEM_ALLOC_TYPE=2", "huge_pages=true" },
		{ "MEM_ALLOC_TYPE=ANON", "huge_pages=false" },
		{ "INTERNAL_THREAD_AFFINITY=7-9,3", "cpu=3 thread_cpu=3" },
		{ "INTERNAL_THREAD_AFFINITY=0x300000000000000000", "cpu=68 thread_cpu=68" },
		{ "INTERNAL_THREAD_AFFINITY=-1", "cpu=auto thread_cpu=auto" },
		{ "TRACELEVEL=WARN", "level=error" },
		{ "TRACELEVEL=4", "level=debug" },
		{ "LOG_FILE=/tmp/%d.%d", "file=/tmp/%p.%d" },
	};

	for (const auto &[assignment, expected] : cases) {
		EXPECT_EQ(options(std::string("VMA_") + assignment), expected);
		EXPECT_EQ(options("", std::string("XLIO_") + assignment), expected);
	}
}

TEST_F(Import, SaysWhichOfTwoValuesItTook)
{
	EXPECT_EQ(options("VMA_RX_POLL=-1\nVMA_SELECT_POLL=5\n"), "spin=forever");
	EXPECT_TRUE(has(read("x.conf"), { "line 2: VMA_SELECT_POLL=5" }));
	EXPECT_EQ(options("VMA_SELECT_SKIP_OS=9\nVMA_SELECT_POLL_OS_RATIO=5\n"),
		  "kernel_interval=5us");
	EXPECT_EQ(options("VMA_RX_POLL=1\nXLIO_RX_POLL=2\n"), "spin=2us");
	EXPECT_TRUE(has(read("x.conf"), { "line 1: VMA_RX_POLL=1", "line 2" }));
	EXPECT_EQ(options("VMA_RX_POLL=1\n", "VMA_RX_POLL=3"), "spin=3us");
	EXPECT_TRUE(has(read("x.conf"), { "line 1: VMA_RX_POLL=1", "environment" }));
}

TEST_F(Import, FindsVariablesWherePeopleSetThem)
{
	for (const char *text : {
		     "VMA_SPEC=latency LD_PRELOAD=libvma.so VMA_RX_POLL=7 ./feed --port 1",
		     "export LD_PRELOAD=/usr/lib64/libvma.so\nexport VMA_SPEC='latency' "
		     "VMA_RX_POLL=\"7\"",
		     "\xef\xbb\xbfVMA_SPEC=latency \\\r\n  VMA_RX_POLL=7 \\\r\n  feed\r\n",
		     "VMA_SPEC = latency;\nVMA_RX_POLL= 7 # it's short\n#VMA_RX_POLL=8\n",
		     "VMA_SPEC=latency; export VMA_SPEC; declare -x VMA_RX_POLL=7",
		     "cd /opt && exec taskset -c 2 /usr/bin/env VMA_SPEC=latency VMA_RX_POLL=7 "
		     "feed >log 2>&1 &",
		     "sudo -u feed VMA_SPEC=latency sh -c 'VMA_RX_POLL=7 feed'",
		     "N=7 SPEC=${1:-latency}\nexport VMA_SPEC=$SPEC VMA_RX_POLL=\"${N}\"",
		     ": ${VMA_SPEC:=latency}\nFLAGS='VMA_RX_POLL=7 A=1'\nenv $FLAGS feed",
		     "#!/bin/sh\nlog() { echo \"$(date \"+%T\") $#\"; }\nlog start\ncat <<-'EOF'\n"
		     "\tuse it's flags\n\tEOF\ncase $1 in start) if true; then VMA_SPEC=latency; "
		     "fi;; esac\n"
		     "daemon --user feed \"VMA_RX_POLL=7 feed\"",
		     "setenv VMA_SPEC latency\nsetenv VMA_RX_POLL 7",
		     "FROM debian\nENV VMA_SPEC=latency\nENV VMA_RX_POLL 7",
		     "docker run -e VMA_SPEC=latency --env=VMA_RX_POLL=7 feed",
		     "Environment=VMA_SPEC=latency VMA_RX_POLL=7",
		     "[Unit]\nDescription=Bob's feed\n[Service]\n; Environment=VMA_SPEC=none\n"
		     "Environment = \"LD_PRELOAD=libxlio.so\" \\\n# why\n  'XLIO_SPEC=latency'\n"
		     "ExecStart=-/usr/bin/env XLIO_RX_POLL=7 /opt/feed\n",
	     }) {
		EXPECT_EQ(options(text), "profile=latency spin=7us") << text;
		EXPECT_EQ(import(text).err, "") << text;
	}
	EXPECT_EQ(
		options("Environment=VMA_RX_POLL=1\nEnvironment=\nEnvironment=VMA_LOG_FILE=/$a%%d"),
		"file=/$a%p");
	EXPECT_TRUE(has(rules("#!/bin/sh\ncat >libvma.conf <<EOF\nuse os tcp_server *:1\nEOF\n"),
			{ "port = 1;" }));
}

TEST_F(Import, CombinesSeveralFiles)
{
	ok("cp \"$SOURCE\"/tests/config/vma/* .; shunt config import libvma.conf start feed.env "
	   "feed.service >x.conf");
	EXPECT_TRUE(has(ok("values x.conf"),
			{ "profile = \"latency\"", "spin = \"forever\"", "huge_pages = true",
			  "thread_cpu = 2", "file = \"/var/log/feed/%p.log\"",
			  "program = \"feed*\"", "remote_port = 53" }));
}

TEST_F(Import, ReadsASourcedFileWhereItIsSourced)
{
	write("start", ". /etc/site; . ./start\nVMA_RX_POLL=$POLLS feed\n");
	write("site", "VMA_RX_POLL=1\nPOLLS=2\n");
	EXPECT_TRUE(has(run("shunt config import start site").out, { "spin = \"2us\"" }));
}

TEST_F(Import, DropsNothingWithoutAWord)
{
	const char *const cases[][2] = {
		{ "daemon /tmp/vma", "no daemon" },
		{ "log min-level 9", "log.level" },
		{ "use sdp tcp_server *:1", "only vma and os" },
		{ "use * tcp_server *:1", "only vma and os" },
		{ "use os udp_sender 0.0.0.0:1", "never matches 0.0.0.0" },
		{ "XLIO_TSO=on", "shunt config --help" },
		{ "XLIO_INLINE_CONFIG=a.b=1", "JSON" },
		{ "VMA_SPEC=29west", "profile" },
		{ "VMA_RX_POLL=lots", "number" },
		{ "VMA_RX_POLL=-2", "number" },
		{ "VMA_TX_WRE=99999999999999999999", "number" },
		{ "VMA_SELECT_POLL_OS_RATIO=0", "plain peers" },
		{ "VMA_INTERNAL_THREAD_AFFINITY=0x0", "CPU" },
		{ "VMA_INTERNAL_THREAD_AFFINITY=5000", "CPU" },
		{ "VMA_RX_POLL=$POLLS", "known only when" },
		{ "VMA_LOG_FILE=/tmp/$(touch ran)`touch ran`", "known only when" },
		{ "vma_spec=latency", "capitals" },
		{ "VMA_CONFIG_FILE=/opt/other.conf", "import that file too" },
	};

	for (const auto &[text, why] : cases) {
		const Output output = import(text);

		EXPECT_TRUE(has(output.out, { std::string("line 1: ") + text, why }));
		EXPECT_TRUE(has(output.err, { "1 setting ", "see the end of the output" })) << text;
		EXPECT_EQ(ok("values x.conf; test ! -e ran"), ok("values")) << text;
	}
	for (const char *text :
	     { "echo export VMA_SPEC=latency", "feed VMA_SPEC=latency", "FLAGS='VMA_SPEC=latency'",
	       "A=$(VMA_SPEC=latency feed); echo $A", "#!/bin/sh\n. /etc/feed.env",
	       "VMA_SPEC: latency", "EnvironmentFile=-/etc/feed.env",
	       "Environment=VMA_LOG_FILE=/tmp/%i" }) {
		EXPECT_TRUE(has(import(text).err, { " left out" })) << text;
		EXPECT_EQ(options(text), "") << text;
	}
	EXPECT_TRUE(has(
		import("VMA_FORK=1 LD_PRELOAD=libvma.so feed\nulimit -l unlimited\n").out,
		{ "LD_PRELOAD=libvma.so", "shunt run", "VMA_FORK=1", "always work", "line 2" }));
	EXPECT_TRUE(has(import("", "XLIO_MTU=1").out, { "environment: XLIO_MTU=1" }));
	EXPECT_TRUE(has(import("#!/bin/sh\nfeed\n").err, { "nothing of VMA's" }));
}

TEST_F(Import, TextStaysText)
{
	/* The settings' reader takes typographic quotes for plain ones, and CR for a line's end. */
	for (const std::string end : { "\"", "\\\"", "\xe2\x80\x9d", "\n", "\r", "\"\n", "*/" }) {
		const std::string text = "/x" + end + "; path = kernel; #";

		write("text", text);
		ok(R"sh(cp /dev/null "$(tr -d / <text)"; export VMA_LOG_FILE=$(<text) VMA_MTU=$(<text)
		   shunt config import "$(tr -d / <text)" /dev/null >x.conf 2>/dev/null)sh");
		EXPECT_EQ(ok("value path -c x.conf"), "\"auto\" default\n") << text;
		EXPECT_EQ(ok("value file -c x.conf | sed 's/ [^ ]*$//'"),
			  ok("value file -s \"log.file=$(<text)\" | sed 's/ command line$//'"));
	}
	/* Taking the byte-order mark out of this leaves such a quote. */
	EXPECT_TRUE(
		has(rules("application-id a\xe2\x80\xef\xbb\xbf\x9d;spin=0;//b *\napplication-id "
			  "a\xe2\x80\xef\xbb\xbf\x9d;spin=0; *\nuse os tcp_server *:1"),
		    { R"(program = "a\xe2\x80\x9d;spin=0;";)" }));
}

TEST_F(Import, NamesTheLineOfAMistake)
{
	write("in", "use os tcp_sever *:1\nuse os tcp_server 1.2.3:1\nuse os tcp_server *:0\n"
		    "use os tcp_server *\nuse kernel tcp_server *:1\nuse os\nusee\n"
		    "use os tcp_server *:\n");
	EXPECT_TRUE(has(fails(2, "shunt config import in"),
			{ ":1: unknown role", "\"tcp_server\"", ":2: \"1.2.3\" is not an address",
			  ":3: \"0\" is not a port", ":4: expected ADDRESS:PORTS",
			  ":5: unknown transport", ":6: expected use", ":7: unknown statement",
			  ":8: the port is missing" }));
	/* Beside commands, a misspelt statement does not pass for one. */
	write("in", "export A=1\nusee os tcp_server *:1\naplication-id a *\nA='b\nc\n");
	EXPECT_TRUE(has(
		fails(2, "shunt config import in"),
		{ ":2: unknown statement", ":3: unknown statement", ":4: this ' is not closed" }));
	write("in", "{\n  \"profiles\": { \"spec\": \"latency\" }\n}\n");
	EXPECT_TRUE(has(fails(2, "shunt config import in"), { "JSON" }));
	EXPECT_TRUE(has(fails(2, "shunt config import ."), { "folder" }));
}

TEST_F(Import, RefusesWhatShuntCouldNotLoad)
{
	EXPECT_TRUE(
		has(fails(2, "seq -f 'use os tcp_server *:%g' 1025 >in; shunt config import in"),
		    { "at most 1024 rules" }));
	EXPECT_TRUE(has(
		fails(2,
		      "{ seq -f 'use vma udp_connect *:%g' 40; echo 'use os udp_connect *:*'\n"
		      "seq -f 'use os udp_sender 10.0.0.%g:*' 40; } >in; shunt config import in"),
		{ "at most 1024 rules" }));
	EXPECT_TRUE(has(fails(2, "seq -f 'VMA_MTU=%g' 60000 >in; shunt config import in"),
			{ "larger than" }));
	EXPECT_TRUE(
		has(fails(2, "{ echo A=a; seq -f 'A=$A$A # %g' 64; } >in; shunt config import in"),
		    { "expand" }));
	EXPECT_TRUE(has(fails(2, "{ echo A=; seq -f '${A%g:-' 9000; } >in; shunt config import in"),
			{ "nested too deeply" }));
}

} /* namespace */
