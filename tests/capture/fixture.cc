#include "capture/fixture.h"

#include <spawn.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#include <fstream>
#include <sstream>

Connection::Connection(net_family family)
{
	const int listener = net_listen(family);

	fds[0] = net_connect(family, net_port(listener));
	fds[1] = net_accept(listener);
	close(listener);
	for (int end = 0; end < 2; end++)
		ports[end] = net_port(fds[end]);
}

std::string Connection::prepare(int end, size_t size)
{
	std::string bytes(size, '\0');

	pattern_fill(bytes.data(), size, ports[end], sent[end].size());
	sent[end] += bytes;
	return bytes;
}

void Connection::send(int end, size_t size)
{
	CHECK_EQ(MUST(write(fds[end], prepare(end, size).data(), size)), size);
}

void Connection::note_received(int end, const std::string &bytes)
{
	CHECK(sent[!end].compare(received[end], bytes.size(), bytes) == 0);
	received[end] += bytes.size();
}

void Connection::receive(int end)
{
	std::string bytes(sent[!end].size() - received[end], '\0');

	if (!bytes.empty())
		CHECK_EQ(MUST(recv(fds[end], bytes.data(), bytes.size(), MSG_WAITALL)),
			 bytes.size());
	note_received(end, bytes);
}

void Connection::exchange(size_t size)
{
	for (int end = 0; end < 2; end++) {
		send(end, size);
		receive(!end);
	}
}

void Connection::make_fast()
{
	AWAIT((exchange(), status_is_fast(fds[0]) && status_is_fast(fds[1])));
	check_fast();
}

void Connection::check_fast()
{
	const traffic before[] = { traffic_of(fds[0]), traffic_of(fds[1]) };

	exchange(64);
	for (int end = 0; end < 2; end++)
		traffic_check_sent(fds[end], &before[end], 64);
}

Stream Connection::stream(const Pcapng &file, int end) const
{
	return file.stream(ports[end], ports[!end]);
}

void Connection::expect_in(const Pcapng &file, size_t first, size_t second) const
{
	for (int end = 0; end < 2; end++) {
		const Stream found = stream(file, end);
		const std::string wanted = sent[end].substr(end ? second : first);

		EXPECT_EQ(found.missing, 0U);
		EXPECT_EQ(found.bytes.size(), wanted.size()) << "from end " << end;
		EXPECT_TRUE(found.bytes == wanted) << "from end " << end;
	}
}

void Capture::SetUp()
{
	const std::string build = test_file("..");
	const char *const arguments[] = { "env",  "-u",	  "LD_PRELOAD", "SHUNT_CONFIG=/dev/null",
					  "bash", nullptr };
	const char *const earlier = getenv("SHUNT_TEST_FOLDER");
	posix_spawn_file_actions_t actions;
	int input[2], results[2];
	pid_t child;

	folder = earlier ? earlier : "/tmp/shunt-test-XXXXXX";
	CHECK(earlier || mkdtemp(folder.data()));
	MUST(chdir(folder.c_str()));
	/* Yama would let only an ancestor. */
	prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
	MUST(pipe2(input, O_CLOEXEC));
	MUST(pipe2(results, O_CLOEXEC));
	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_adddup2(&actions, input[0], STDIN_FILENO);
	posix_spawn_file_actions_adddup2(&actions, results[1], STDOUT_FILENO);
	CHECK_EQ(posix_spawnp(&child, "env", &actions, nullptr, (char **)arguments, environ), 0);
	posix_spawn_file_actions_destroy(&actions);
	close(input[0]);
	close(results[1]);
	to_shell = fdopen(input[1], "w");
	from_shell = fdopen(results[0], "r");
	CHECK_EQ(shell("PATH='" + build + "':$PATH self=" + std::to_string(getpid())), 0);
}

void Capture::TearDown()
{
	EXPECT_EQ(shell("{ kill -KILL $(jobs -p); wait; } 2>/dev/null; rm -rf \"$PWD\""), 0);
}

int Capture::shell(const std::string &line) const
{
	char status[16];

	fprintf(to_shell, "{ %s\n} </dev/null >&2; echo $?\n", line.c_str());
	fflush(to_shell);
	CHECK(fgets(status, sizeof(status), from_shell));
	return std::stoi(status);
}

std::string Capture::contents(const std::string &name) const
{
	std::ostringstream text;

	text << std::ifstream(folder + "/" + name, std::ios::binary).rdbuf();
	return text.str();
}

std::string Capture::output(const std::string &line) const
{
	shell("{ " + line + "\n} &>.output");
	return contents(".output");
}

void Capture::start(const std::string &arguments) const
{
	CHECK_EQ(shell(": >log; shunt capture -w out " + arguments + " 2>log & capture=$!"), 0);
	AWAIT(!contents("log").empty() && contents("log").find("capturing") != std::string::npos);
}

int Capture::stop(const std::string &signal) const
{
	return shell("kill -" + signal + " $capture; wait $capture 2>/dev/null");
}

Pcapng Capture::finish() const
{
	EXPECT_EQ(stop(), 0) << contents("log");
	EXPECT_TRUE(has(contents("log"), "nothing missed"));
	return Pcapng("out");
}

void Capture::restart_recording(const std::string &settings)
{
	mkdir("records", 0700);
	std::ofstream("settings") << "capture = { directory = \"records\"; };\n"
				  << settings << "\n";
	case_restart_with(("SHUNT_CONFIG=" + folder + "/settings").c_str(),
			  ("SHUNT_TEST_FOLDER=" + folder).c_str(), nullptr);
}

int Capture::convert(const std::string &flags) const
{
	return shell("shunt capture -r records -w out " + flags + " 2>log");
}

std::string fast_path()
{
	return test_path() == SHUNT_PATH_RDMA ? "rdma" : "shm";
}

std::set<std::string> both_paths()
{
	return { "kernel", fast_path() };
}

std::string process_name(pid_t pid, const std::string &program)
{
	return program + "[" + std::to_string(pid) + "]";
}

testing::AssertionResult has(const std::string &text, const std::string &part)
{
	if (text.find(part) != std::string::npos)
		return testing::AssertionSuccess();
	return testing::AssertionFailure() << "no '" << part << "' in:\n" << text;
}
