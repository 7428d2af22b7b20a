/*
 * A FIX 4.2 session on QuickFIX, which itself checks each message's checksum and sequence number.
 *
 *	fix exchange SETTINGS		fills every order
 *	fix trader SETTINGS COUNT	sends orders, checks their reports, and prints their size
 *
 * With a COUNT of 0 the trader goes on slowly until the file `enough` exists. It leaves the
 * session's bytes in the files `sent` and `received`.
 */

/* QuickFIX's headers have exception specifications, so this is built as C++14. */
#pragma GCC diagnostic ignored "-Wdeprecated"
#ifdef __clang__
#pragma clang diagnostic ignored "-Wdynamic-exception-spec"
#endif

#include <quickfix/Application.h>
#include <quickfix/MessageStore.h>
#include <quickfix/Session.h>
#include <quickfix/SocketAcceptor.h>
#include <quickfix/SocketInitiator.h>
#include <quickfix/fix42/ExecutionReport.h>
#include <quickfix/fix42/NewOrderSingle.h>

#include <unistd.h>

#include <climits>
#include <fstream>
#include <future>
#include <iostream>

namespace
{

constexpr int ORDERS_IN_FLIGHT = 16;

void require(bool condition, const std::string &failure)
{
	if (condition)
		return;
	std::cerr << failure << std::endl;
	_exit(1);
}

std::string text_of(int number)
{
	return std::string(1 + number * 37 % 900, static_cast<char>('a' + number % 26));
}

/* The protocol would repair a gap or a garbled message, and so hide it. */
class Strict : public FIX::NullApplication
{
	void fromAdmin(const FIX::Message &message, const FIX::SessionID &) noexcept override
	{
		const std::string &type = message.getHeader().getField(FIX::FIELD::MsgType);

		require(type != FIX::MsgType_ResendRequest && type != FIX::MsgType_Reject &&
				type != FIX::MsgType_SequenceReset,
			"the session needed repair: " + message.toString());
	}
};

class Exchange : public Strict
{
	/* NOLINTNEXTLINE(bugprone-exception-escape): an exception is to fail the job. */
	void fromApp(const FIX::Message &order, const FIX::SessionID &session) noexcept override
	{
		FIX42::ExecutionReport report;

		for (const int field : { FIX::FIELD::ClOrdID, FIX::FIELD::Symbol, FIX::FIELD::Side,
					 FIX::FIELD::Text })
			report.setField(field, order.getField(field));
		report.set(FIX::OrdStatus(FIX::OrdStatus_FILLED));
		report.setField(FIX::FIELD::CumQty, order.getField(FIX::FIELD::OrderQty));
		FIX::Session::sendToTarget(report, session);
	}
};

class Trader : public Strict
{
public:
	explicit Trader(int count) : count(count ? count : INT_MAX)
	{
	}

	std::promise<size_t> finished;

private:
	int count;
	int sent = 0, filled = 0;
	size_t bytes = 0;

	void send_order(const FIX::SessionID &session)
	{
		FIX42::NewOrderSingle order;

		order.set(FIX::ClOrdID(std::to_string(sent)));
		order.set(FIX::Symbol("TEST"));
		order.set(FIX::Side(FIX::Side_BUY));
		order.set(FIX::OrderQty(sent + 1));
		order.set(FIX::Text(text_of(sent++)));
		require(FIX::Session::sendToTarget(order, session), "an order was not sent");
		bytes += order.toString().size();
	}

	void onLogon(const FIX::SessionID &session) override
	{
		while (sent < std::min(count, ORDERS_IN_FLIGHT))
			send_order(session);
	}

	void onLogout(const FIX::SessionID &) override
	{
		require(filled == count, "the session ended early");
	}

	void fromApp(const FIX::Message &report, const FIX::SessionID &session) noexcept override
	{
		require(report.getField(FIX::FIELD::ClOrdID) == std::to_string(filled) &&
				report.getField(FIX::FIELD::CumQty) == std::to_string(filled + 1) &&
				report.getField(FIX::FIELD::Text) == text_of(filled),
			"wrong report: " + report.toString());
		bytes += report.toString().size();
		if (count == INT_MAX && (usleep(1000), !access("enough", F_OK)))
			count = sent;
		if (++filled == count)
			finished.set_value(bytes);
		else if (sent < count)
			send_order(session);
	}
};

class Transcript : public FIX::LogFactory
{
	struct Files : FIX::NullLog {
		void onIncoming(const std::string &message) override
		{
			received << message << std::flush;
		}

		void onOutgoing(const std::string &message) override
		{
			sent << message << std::flush;
		}

		std::ofstream sent{ "sent" }, received{ "received" };
	};

	FIX::Log *create() override
	{
		return new FIX::NullLog;
	}

	FIX::Log *create(const FIX::SessionID &) override
	{
		return new Files;
	}

	void destroy(FIX::Log *log) override
	{
		delete log;
	}
};

void run_exchange(const FIX::SessionSettings &settings)
{
	FIX::MemoryStoreFactory store;
	Exchange exchange;

	FIX::SocketAcceptor(exchange, store, settings).block();
}

void run_trader(const FIX::SessionSettings &settings, int count)
{
	FIX::MemoryStoreFactory store;
	Trader trader(count);
	Transcript transcript;
	FIX::SocketInitiator initiator(trader, store, settings, transcript);

	initiator.start();
	std::cout << trader.finished.get_future().get() << std::endl;
	initiator.stop();
}

} // namespace

int main(int argc, char **argv)
try {
	require(argc >= 3 && argc == (std::string(argv[1]) == "trader" ? 4 : 3), "wrong arguments");
	if (argc == 4)
		run_trader(FIX::SessionSettings(argv[2]), std::stoi(argv[3]));
	else
		run_exchange(FIX::SessionSettings(argv[2]));
	return 0;
} catch (const std::exception &error) {
	std::cerr << error.what() << std::endl;
	return 1;
}
