/* The commands on hosts with RDMA devices: the two guests of a running tools/lab. */
#pragma once

#include "cli/shell.h"

class Lab : public Shell
{
protected:
	std::string parent_folder() const override
	{
		const char *lab = getenv("LAB_DIR");

		if (!lab || system(SOURCE_FOLDER "/tools/lab status >/dev/null 2>&1"))
			case_skip("no RDMA: start tools/lab, and export LAB_DIR");
		return lab;
	}

	/* A command line that runs the script in a guest, as run() does here. */
	std::string in(const std::string &guest, const std::string &script)
	{
		const std::string name = ".guest" + std::to_string(scripts++);

		write(name, ". \"$SOURCE/tests/cli/functions.sh\"\n" + script + "\n");
		return "\"$SOURCE/tools/lab\" " + guest +
		       " \"$(printf '%q ' env PATH=\"$PATH\" SOURCE=\"$SOURCE\" BUILD=\"$BUILD\" "
		       "SHUNT_CONFIG=/dev/null bash " +
		       name + ")\"";
	}

	/* What each end of a test prints, the listener first, each followed by its exit status. */
	std::string doctors(const std::string &listener_flags, const std::string &client_flags,
			    const std::string &prefix = "")
	{
		return ok("rm -f listener\n" +
			  in("b", prefix + "shunt doctor --listen " + listener_flags +
					  " || echo status $?") +
			  " >listener & await grep Listening listener\n" +
			  in("a", prefix + "shunt doctor 192.0.2.2 " + client_flags +
					  " || echo status $?") +
			  " >client; wait $!; cat listener client");
	}

	int scripts = 0;
};
