/* shunt stat --delays. A busy machine makes any wait longer, so these only check lower bounds. */
#include "cli/lab.h"

namespace
{

using Delays = Network;

/* late PID: how many of its reads had waited for 100 ms. */
const std::string late = "late() { sockets $1 '[.delays.buckets[] | select((.below_ns // 1e99) > "
			 "1e8).reads] | add'; }\n";
const std::string await_timing = "shunt stat --delays on $client\n"
				 "await shows $client '.delays != null'; sleep 0.3; touch go\n";

/* The client reads an echo only after `read` exists. */
std::string with_idle_reader(const std::string &flags, const std::string &steps)
{
	return late + "serve; replace=yes talk " + flags + " -- chatter go " + steps +
	       " touch done await never & client=$!\n"
	       "await shows $client '.rx_messages | add > 100'\n" +
	       await_timing +
	       "await test -e sent; before=$(late $client); sleep 0.3; touch read\n"
	       "await test -e done; echo $(($(late $client) - before))\n"
	       "sockets $client '[.rx_path, .delays.longest_ns >= 2.5e8]'";
}

TEST_F(Delays, AreNotTimedUntilAskedForNorAfterwards)
{
	EXPECT_EQ(ok("serve; replace=yes talk -- until shm chatter never & client=$!\n"
		     "await_fast $client; sleep 0.2; query $client '[.times_reads, "
		     ".sockets[].delays]'\n"
		     "shunt stat $client | grep -c MAX-DELAY || true\n" +
		     await_timing +
		     "count() { sockets $client '[.delays.buckets[].reads] | add'; }\n"
		     "shunt stat $client | grep -cE 'MAX-DELAY|timing reads'\n"
		     "query $client '[.times_reads, .disabled, .sockets[].path]'\n"
		     "sockets $client '[.delays.buckets[].below_ns][:4]'\n"
		     "shunt stat --delays off $client\n"
		     "is_still() { local first=$(count); sleep 0.2; ((first && first == "
		     "$(count))); }\n"
		     "await is_still; query $client .times_reads"),
		  "[false,null]\n0\n2\n[true,false,\"shm\"]\n[1000,3000,10000,30000]\nfalse\n");
}

TEST_F(Delays, ShowAReaderThatWasAway)
{
	EXPECT_EQ(ok(with_idle_reader("", "until shm send 10 touch sent await read take 10")),
		  "1\n[\"shm\",true]\n");
}

TEST_F(Delays, ShowItOnTheKernelToo)
{
	EXPECT_EQ(ok(with_idle_reader("-s path=kernel", "send 10 touch sent await read take 10")),
		  "1\n[\"kernel\",true]\n");
}

TEST_F(Delays, CountFromTheOldestByteHoweverManySendsFollow)
{
	/* Each byte comes back by itself, and so there are far more than the ring has marks for. */
	EXPECT_EQ(ok("serve; replace=yes talk -- chatter go trickle read take 1 touch done await "
		     "never & client=$!\n"
		     "await_fast $client\n" +
		     await_timing +
		     "await shows $client '(.tx_bytes | add) > (.rx_bytes | add) + 100'\n"
		     "sleep 0.5; touch read; await test -e done\n"
		     "sockets $client '[.rx_path, .delays.longest_ns >= 5e8]'"),
		  "[\"shm\",true]\n");
}

std::string with_idle_receiver(const std::string &sender)
{
	return late +
	       "shunt run caster bind 127.0.0.1 5000 listen go touch idle await read receive 1 "
	       "touch done await never & client=$!\n" +
	       sender +
	       " to 127.0.0.1 5000 cast never &\n"
	       "await shows $client '.rx_messages | add > 200'\n" +
	       await_timing +
	       "await test -e idle; before=$(late $client); sleep 0.3; touch read\n"
	       "await test -e done; echo $(($(late $client) - before))\n"
	       "sockets $client '[.rx_path, .delays.longest_ns >= 2.5e8]'";
}

TEST_F(Delays, OfDatagramsShowOnEitherPath)
{
	EXPECT_EQ(ok(with_idle_receiver("shunt run caster")), "1\n[\"shm\",true]\n");
	EXPECT_EQ(ok("rm go idle read done\n" + with_idle_receiver("caster")),
		  "1\n[\"kernel\",true]\n");
}

TEST_F(Delays, RefuseMistakes)
{
	EXPECT_TRUE(has(fails(2, "shunt stat --delays yes 1"), { "on or off" }));
	EXPECT_TRUE(has(fails(2, "shunt stat --delays on"), { "name a process" }));
	EXPECT_TRUE(has(fails(2, "shunt stat --json --delays on 1"), { "no other flag" }));
	EXPECT_TRUE(has(fails(1, "shunt stat --delays on $$"), { "Shunt" }));
}

TEST_F(Lab, DelaysShowAReaderThatWasAwayOnRdma)
{
	const std::string run =
		"shunt run -s spin=0 -s rdma.peers=192.0.2.0/24 -s rdma.timeout=5s ";

	EXPECT_EQ(ok(in("b", run + "talker listen 7000 accept echo") + " &\n" +
		     in("a",
			run +
				"talker connect 192.0.2.2 7000 until rdma chatter go send 10 "
				"touch sent await read take 10 touch done await over & client=$!\n"
				"await_fast $client\n" +
				await_timing +
				"await test -e sent; sleep 3; touch read; await test -e done\n"
				"sockets $client '[.rx_path, .delays.longest_ns >= 2e9]'\n"
				"touch over; wait $client") +
		     "; wait $!"),
		  "[\"rdma\",true]\n");
}

} /* namespace */
