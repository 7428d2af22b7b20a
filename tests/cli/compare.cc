/* tools/compare: its arithmetic, verdicts and chart, and one real row. Never speeds. */
#include <sched.h>

#include "cli/shell.h"

namespace
{

class Compare : public Network
{
protected:
	/* The table for one line's rounds, with single spaces. Fields are separated by '|'. */
	std::string table(const std::string &rounds) const
	{
		write("rounds", rounds);
		return ok("(echo 'row|row'; cat rounds) | tr '|' '\\t' | tee -a all |"
			  "\"$BUILD/tabulate\" host results | sed 1d | tr -s ' '");
	}
};

TEST_F(Compare, TakesRatiosRoundByRound)
{
	/* The rounds' ratios are 10, 2 and 3, while that of the medians is 4. */
	EXPECT_EQ(table("line|ping|ns|kernel|gain|4\n"
			"base|1|1000|kernel\nshunt|1|100|shm\n"
			"shunt|1|1000|shm\nbase|1|2000|kernel\n"
			"base|1|1200|kernel\nshunt|1|400|shm\n"),
		  "ping kernel 1.20 us 400 ns shm 3.00x >= 4x MISSED\n");
}

TEST_F(Compare, JudgesEachKindOfTarget)
{
	EXPECT_EQ(table("line|a|/s|kernel|gain|0.95\nbase|1|2e6|-\nshunt|1|1.92e6|-\n"),
		  "a kernel 2.00 M/s 1.92 M/s - 0.96x >= 0.95x met\n");
	EXPECT_EQ(table("line|b|ns|floor|cost|2\nbase|1|100|-\nshunt|1|210|shm\n"),
		  "b floor 100 ns 210 ns shm 2.10x <= 2x MISSED\n");
	EXPECT_EQ(table("line|c|B|kernel|extra|1048576\nbase|1|1048576|-\nshunt|1|1572864|-\n"),
		  "c kernel 1.00 MiB 1.50 MiB - +512 KiB <= 1.00 MiB met\n");
	EXPECT_TRUE(has(table("line|d|/s|kernel|gain|1\nbase|1|1|kernel\nshunt|1|9|kernel\n"
			      "base|1|1|kernel\nshunt|1|9|shm\n"),
			{ "kernel 9.00x >= 1x NOT FAST" }));
}

TEST_F(Compare, ChartsOnlyWhatWasFast)
{
	table("line|a <b> & c|ns|kernel|gain|4\nbase|1|8000|kernel\nshunt|1|200|shm\n");
	table("line|slow|/s|kernel|gain|4\nbase|1|10|kernel\nshunt|1|10|kernel\n");
	const std::string chart =
		ok("\"$BUILD/tabulate\" host results chart <all >table; cat chart");

	EXPECT_TRUE(has(chart,
			{ "<svg", "a &lt;b&gt; &amp; c", "8.00 µs", "200 ns", "40×", "</svg>" }));
	EXPECT_TRUE(lacks(chart, "slow"));
}

TEST_F(Compare, RunsARowAndProvesItsPath)
{
	cpu_set_t cpus;

	ASSERT_EQ(sched_getaffinity(0, sizeof(cpus), &cpus), 0);
	if (CPU_COUNT(&cpus) < 2)
		case_skip("needs two CPUs");
	/* As its second half, which installs and builds nothing. */
	EXPECT_TRUE(has(
		ok("ln -s \"$BUILD\"/{shunt,tabulate} .; BUILD_DIR=. COMPARE_SCRATCH=. "
		   "SHUNT_STREAM_STALL=1min \"$SOURCE/tools/compare\" -r 1 floor tcp-epoll"),
		{ "64 B one way", "bare ring", " shm ", "<= 1.1x", "epoll", "of 2 targets met" }));
	EXPECT_TRUE(has(read("compare.tsv"), { "floor\t", "\tshm\t" }));
}

TEST_F(Compare, MisuseIsExplained)
{
	static const char *const misuses[][2] = {
		{ "reddis", "no row is named 'reddis'" },
		{ "--rounds 0", "from 1 to 99" },
		{ "--chart absent/speed.svg", "cannot write the chart" },
		{ "--lab --chart speed.svg", "emulated times are not for a chart" },
		{ "--fast", "unknown option" },
	};

	for (const auto &[flags, cause] : misuses)
		EXPECT_TRUE(has(fails(2, std::string("\"$SOURCE/tools/compare\" ") + flags),
				{ cause }));
	EXPECT_TRUE(
		has(ok("\"$SOURCE/tools/compare\" --list 'redis*'"), { "redis-1", "redis-50" }));
}

} // namespace
