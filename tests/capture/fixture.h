/* Runs shunt capture on the case's own process, from a shell that holds none of its sockets. */
#pragma once

#include "capture/pcapng.h"
#include "harness/cases.h"

/* A connection within this process, and all that was sent on it. */
struct Connection {
	explicit Connection(net_family family = NET_IPV4);

	/* Fresh bytes, which count as sent by that end. */
	std::string prepare(int end, size_t size);
	void send(int end, size_t size);
	/* Reads all that the other end has sent, and checks it. */
	void receive(int end);
	void note_received(int end, const std::string &bytes);
	void exchange(size_t size = 100);
	void make_fast();
	/* One exchange, whose path is proven. */
	void check_fast();
	/* Both directions are in the file from those positions on, whole and once. */
	void expect_in(const Pcapng &file, size_t first = 0, size_t second = 0) const;
	Stream stream(const Pcapng &file, int end) const;

	int fds[2]; /* the client's is first */
	uint16_t ports[2];
	std::string sent[2];
	size_t received[2] = {};
};

class Capture : public testing::Test
{
protected:
	void SetUp() override;
	void TearDown() override;

	/* Runs a line in the scratch folder, where $self is this process. Returns its status. */
	int shell(const std::string &line) const;
	/* Its output, with its errors. */
	std::string output(const std::string &line) const;
	std::string contents(const std::string &name) const;

	/* Returns once it is capturing, to the file `out`. Sets $capture. */
	void start(const std::string &arguments = "$self") const;
	/* Returns the exit status. What it has said is in `log`. */
	int stop(const std::string &signal = "INT") const;
	/* Stops a capture that must have missed nothing. */
	Pcapng finish() const;

	/* Restarts the case with these settings, and with capture.directory as `records`. */
	void restart_recording(const std::string &settings = "record = true;");
	int convert(const std::string &flags = "") const;

	std::string folder;

private:
	FILE *to_shell = nullptr, *from_shell = nullptr;
};

std::string fast_path();
std::set<std::string> both_paths();
std::string process_name(pid_t pid, const std::string &program = program_invocation_short_name);
testing::AssertionResult has(const std::string &text, const std::string &part);
