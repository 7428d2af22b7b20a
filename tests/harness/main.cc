/* Joins Google Test to the runner. With SHUNT_TEST_CASE set, runs that case in this process. */
#include "harness/cases.h"

/* Google Test has these from 1.12 on. */
#ifndef GTEST_FLAG_GET
#define GTEST_FLAG_GET(name) testing::GTEST_FLAG(name)
#define GTEST_FLAG_SET(name, value) (testing::GTEST_FLAG(name) = (value))
#endif

namespace
{
class CaseInC : public testing::Test
{
public:
	explicit CaseInC(void (*function)()) : body(function)
	{
	}

private:
	void TestBody() override
	{
		body();
	}

	void (*body)();
};

/* A fatal failure ends the case wherever it happens: in a helper, a thread or a child. */
class Reporter : public testing::EmptyTestEventListener
{
	void OnTestPartResult(const testing::TestPartResult &part) override
	{
		if (part.skipped())
			case_skip(part.message());
		if (part.failed())
			fprintf(stderr, "%s:%d: Failure in process %d\n%s\n",
				part.file_name() ? part.file_name() : "?", part.line_number(),
				getpid(), part.message());
		if (part.fatally_failed())
			case_abandon();
	}
};

int run_case(const char *name)
{
	testing::UnitTest *program = testing::UnitTest::GetInstance();
	testing::TestEventListeners &listeners = program->listeners();

	delete listeners.Release(listeners.default_result_printer());
	listeners.Append(new Reporter);
	GTEST_FLAG_SET(filter, name);
	/* pthread_cancel unwinds as an exception, and a debugger wants the place of a throw. */
	GTEST_FLAG_SET(catch_exceptions, false);
	setenv("SHUNT_TEST_CASE", name, 1);
	if (test_has_shunt() && !shunt_is_loaded())
		CASE_FAIL("SHUNT_TEST_PATH asks for a fast path, but libshunt.so is not loaded");

	const int status = RUN_ALL_TESTS();

	if (program->test_to_run_count() != 1)
		CASE_FAIL("no single case is named %s", name);
	return status;
}
} // namespace

void case_register(const char *suite, const char *name, const char *file, int line, void (*body)())
{
	testing::RegisterTest(suite, name, nullptr, nullptr, file, line,
			      [body]() -> testing::Test * { return new CaseInC(body); });
}

int main(int argc, char **argv)
{
	const testing::UnitTest *program = testing::UnitTest::GetInstance();
	std::vector<std::string> names;
	std::vector<const char *> texts;

	testing::InitGoogleTest(&argc, argv);
	if (const char *name = getenv("SHUNT_TEST_CASE"))
		return run_case(std::string(name).c_str());
	if (GTEST_FLAG_GET(list_tests))
		return RUN_ALL_TESTS();
	for (int i = 0; i < program->total_test_suite_count(); i++) {
		const testing::TestSuite *suite = program->GetTestSuite(i);

		for (int j = 0; j < suite->total_test_count(); j++)
			names.push_back(std::string(suite->name()) + "." +
					suite->GetTestInfo(j)->name());
	}
	texts.reserve(names.size());
	for (const std::string &name : names)
		texts.push_back(name.c_str());
	return runner_run(texts.data(), texts.size(), GTEST_FLAG_GET(filter).c_str(), run_case);
}
