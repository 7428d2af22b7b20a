/* stdio's streams on a socket. */
#include <execinfo.h>

#include <cwchar>
#include <iostream>

#include "harness/cases.h"

namespace
{
class Stdio : public Fast
{
protected:
	void read_from(FILE *stream)
	{
		char data[100];

		for (int round = 0; round < 30; round++) {
			ASSERT_EQ(fread(data, 1, sizeof(data), stream), sizeof(data));
			end_received(&server, data, sizeof(data));
			end_send(&server, 1);
			end_receive(&client, 1);
			end_send(&client, sizeof(data));
		}
		MUST(shutdown(client.fd, SHUT_WR));
		while (const size_t size = fread(data, 1, sizeof(data), stream))
			end_received(&server, data, size);
		EXPECT_TRUE(feof(stream));
		EXPECT_EQ(end_unread(&server), 0U);
	}
};

TEST_F(Stdio, StreamReadsWhatWasUnread)
{
	end_deliver(&client, &server, 10000);

	FILE *const stream = fdopen(server.fd, "r");

	EXPECT_EQ(fileno(stream), server.fd);
	read_from(stream);
}

TEST_F(Stdio, StandardInputReadsWhatWasUnread)
{
	end_deliver(&client, &server, 10000);
	MUST(dup2(server.fd, STDIN_FILENO));
	read_from(stdin);
}

TEST_F(Stdio, FileThatIsRedirectedKeepsItsPlaceAmongUnreadBytes)
{
	FILE *const stream = fopen("/dev/null", "w");
	char data[10];

	MUST(dup2(client.fd, fileno(stream)));
	/* In a process with threads, as on RDMA, that took it to the kernel for a moment. */
	ends_make_fast(&client, &server);
	for (int round = 0; round < 50; round++) {
		end_prepare(&client, data, sizeof(data));
		ASSERT_EQ(fwrite(data, sizeof(data), 1, stream), 1U);
		ASSERT_EQ(fflush(stream), 0);
		end_sent(&client, sizeof(data));
		end_send_fast(&client, 10);
	}
	end_receive(&server, 1000);
}

TEST_F(Stdio, FileThatIsRedirectedReadsWhatWasUnread)
{
	FILE *const stream = fopen("/dev/null", "r");

	end_deliver(&client, &server, 10000);
	MUST(dup2(server.fd, fileno(stream)));
	read_from(stream);
}

TEST_F(Stdio, BacktraceKeepsItsPlaceInTheStream)
{
	void *const address = nullptr;
	char text[9] = "";

	ASSERT_EQ(write(client.fd, "<", 1), 1);
	backtrace_symbols_fd(&address, 1, client.fd);
	ASSERT_EQ(write(client.fd, ">", 1), 1);
	ASSERT_EQ(recv(server.fd, text, 8, MSG_WAITALL), 8);
	EXPECT_STREQ(text, "<[0x0]\n>");
}

TEST_F(Stdio, BacktraceKeepsItsPlaceHoweverLongItTakes)
{
	void *const address = nullptr;
	char text[8] = "";
	Thread writer([&] {
		call_stop_at(SYS_writev);
		backtrace_symbols_fd(&address, 1, client.fd);
		EXPECT_EQ(write(client.fd, ">", 1), 1);
	});

	call_await_stopped();
	for (int round = 0; round < 30; round++) {
		usleep(10000);
		ends_exchange(&client, &server);
	}
	call_resume();
	writer.join();
	ASSERT_EQ(recv(server.fd, text, 7, MSG_WAITALL), 7);
	EXPECT_STREQ(text, "[0x0]\n>");
}

TEST_F(Stdio, CinReadsWhatWasUnread)
{
	std::string line;

	ASSERT_EQ(write(client.fd, "first\n", 6), 6);
	AWAIT(net_count(server.fd, FIONREAD) == 6);
	MUST(dup2(server.fd, STDIN_FILENO));
	ASSERT_EQ(write(client.fd, "second\n", 7), 7);
	EXPECT_TRUE(std::getline(std::cin, line) && line == "first") << line;
}

TEST_F(Stdio, WideStreamReadsWhatWasUnread)
{
	wchar_t line[10] = L"";

	ASSERT_EQ(write(client.fd, "wide\n", 5), 5);
	AWAIT(net_count(server.fd, FIONREAD) == 5);
	ASSERT_TRUE(fgetws(line, 10, fdopen(server.fd, "r")));
	EXPECT_STREQ(line, L"wide\n");
}

TEST_F(Stdio, SocketThatIsBornAsStandardInputWorks)
{
	const int listener = net_listen(NET_IPV4);

	ends_init(&client, &server);
	client.fd = net_connect(NET_IPV4, net_port(listener));
	close(STDIN_FILENO);
	server.fd = net_accept(listener);
	ASSERT_EQ(server.fd, STDIN_FILENO);
	for (int round = 0; round < 50; round++) {
		end_send(&client, 100);
		end_receive(&server, 100);
	}
	end_send(&client, 100);
	read_from(stdin);
}

TEST_F(Stdio, ConnectionIsFastAgainOnceTheStreamIsClosed)
{
	FILE *const stream = fdopen(MUST(dup(server.fd)), "r+");

	status_check_reason(server.fd, "stdio");
	EXPECT_EQ(fclose(stream), 0);
	ends_make_fast(&client, &server);
}

TEST_F(Stdio, BufferedOutputIsFlushedAtExit)
{
	char data[100];

	end_send_fast(&client, 100);

	const pid_t child = in_child([&] {
		end_prepare(&client, data, sizeof(data));
		fwrite(data, 1, sizeof(data), fdopen(client.fd, "w"));
		end_sent(&client, sizeof(data));
		exit(0);
	});

	end_close(&client);
	end_receive_to_eof(&server);
	EXPECT_EQ(child_wait(child), 0);
}

TEST_F(Stdio, StreamOverUnreadBytesAlsoWritesAndCannotSeek)
{
	char bytes[100];

	end_deliver(&client, &server, sizeof(bytes));

	FILE *const stream = fdopen(server.fd, "r+");

	EXPECT_EQ(outcome(fseek(stream, 0, SEEK_SET)), -ESPIPE);
	end_prepare(&server, bytes, sizeof(bytes));
	ASSERT_EQ(fwrite(bytes, sizeof(bytes), 1, stream), 1U);
	ASSERT_EQ(fflush(stream), 0);
	end_sent(&server, sizeof(bytes));
	end_receive(&client, sizeof(bytes));
	ASSERT_EQ(fread(bytes, sizeof(bytes), 1, stream), 1U);
	end_received(&server, bytes, sizeof(bytes));
}
} // namespace
