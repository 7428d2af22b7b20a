/* The one table of VMA's variables. It also makes the one in docs/vma.md: run `make update-docs`.
 */
#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "../describe.h"
#include "../output.h"
#include "base/clock.h"
#include "config/scalar.h"
#include "internal.h"

#define MAX_POLLS 100000000
#define DEFAULT_BUFFERS 200000

/* One variable's value on its way to one option. */
struct attempt {
	struct import *import;
	const struct conversion *row;
	const struct option_spec *option;
	const char *value;
	const char *text;   /* the result, as the settings file takes it */
	struct message why; /* there is none */
};

struct conversion {
	const char *suffix; /* after VMA_ or XLIO_ */
	const char *options[2];
	bool (*convert)(struct attempt *attempt); /* NULL if there is no option to set */
	/* Pairs for by_word(): VMA's words with spaces between, and Shunt's word. */
	const char *const *words;
	/* Where two variables set one option, the larger value wins unless this is set. */
	bool least_wins;
	bool is_lost;	  /* it has no option, though Shunt does not do the same unasked */
	const char *note; /* for the manual, and for the comment above the setting */
};

#define WORDS(...) .convert = by_word, .words = ((const char *const[]){ __VA_ARGS__, NULL })

static bool by_word(struct attempt *attempt)
{
	for (const char *const *pair = attempt->row->words; *pair; pair += 2) {
		char *rest = import_keep(attempt->import, cli_format("%s", *pair));

		while (rest) {
			if (word_is(strsep(&rest, " "), attempt->value)) {
				attempt->text = pair[1];
				return true;
			}
		}
	}
	message_add(&attempt->why, "nothing stands for this value; %s takes ",
		    attempt->option->name);
	scalar_describe(attempt->option, &attempt->why);
	return false;
}

static bool read_number(struct attempt *attempt, long min, long max, long *number)
{
	char *end;

	errno = 0;
	*number = strtol(attempt->value, &end, 10);
	return (end > attempt->value && !*end && !errno && *number >= min && *number <= max) ||
	       message_add(&attempt->why, "expected a number from %ld to %ld", min, max);
}

static bool give(struct attempt *attempt, uint64_t amount)
{
	struct message text = { 0 };

	scalar_format(attempt->option, amount, &text);
	attempt->text = import_keep(attempt->import, cli_format("%s", text.text));
	return true;
}

static uint64_t allowed_value(const struct option_spec *option, uint64_t value)
{
	value = min_u64(max_u64(value, option->min), option->max);
	while (option->power_of_two && (value & (value - 1)))
		value &= value - 1;
	return value;
}

static bool to_count(struct attempt *attempt)
{
	long count;

	return read_number(attempt, 0, INT_MAX, &count) &&
	       give(attempt, allowed_value(attempt->option, (uint64_t)count));
}

static bool to_spin(struct attempt *attempt)
{
	long polls;

	return read_number(attempt, -1, MAX_POLLS, &polls) &&
	       give(attempt, polls < 0 ? FOREVER : (uint64_t)polls * MICROSECOND);
}

static bool to_interval(struct attempt *attempt)
{
	long polls;

	if (!read_number(attempt, 0, INT_MAX, &polls))
		return false;
	if (!polls)
		return message_add(&attempt->why, "Shunt always looks at the kernel's descriptors, "
						  "since plain peers are among them");
	return give(attempt, allowed_value(attempt->option, (uint64_t)polls * MICROSECOND));
}

static bool to_ring_size(struct attempt *attempt)
{
	long buffers;

	return read_number(attempt, 0, INT_MAX, &buffers) &&
	       give(attempt,
		    allowed_value(attempt->option,
				  max_u64((uint64_t)buffers * MIB / DEFAULT_BUFFERS, 256 * KIB)));
}

/* These two return ULONG_MAX for text that names no CPU. A mask may be wider than any integer. */
static unsigned long first_of_mask(const char *digits)
{
	const size_t length = strlen(digits);
	unsigned long first = ULONG_MAX;

	for (size_t i = 0; i < length; i++) {
		const int digit = text_hex_digit(digits[i]);

		if (digit < 0)
			return ULONG_MAX;
		if (digit)
			first = 4 * (length - 1 - i) + (size_t)__builtin_ctz((unsigned int)digit);
	}
	return first;
}

static unsigned long first_of_list(const char *list)
{
	unsigned long first = ULONG_MAX;

	for (char *end; text_is_digit(*list); list = end + strspn(end, ",- "))
		first = min_u64(first, strtoul(list, &end, 10));
	return *list ? ULONG_MAX : first;
}

static bool to_cpu(struct attempt *attempt)
{
	const bool is_mask = attempt->value[0] == '0' && text_lower(attempt->value[1]) == 'x';
	const unsigned long cpu =
		is_mask ? first_of_mask(attempt->value + 2) : first_of_list(attempt->value);

	if (strcmp(attempt->value, "-1") == 0)
		return give(attempt, UINT64_MAX);
	if (cpu > attempt->option->max)
		return message_add(&attempt->why,
				   "expected a mask or a list with a CPU from 0 to %u",
				   (unsigned int)attempt->option->max);
	return give(attempt, cpu);
}

static bool to_log_file(struct attempt *attempt)
{
	char *name = import_keep(attempt->import, cli_format("%s", attempt->value)),
	     *pid = strstr(name, "%d");

	if (pid)
		pid[1] = 'p';
	attempt->text = name;
	return (*name && strlen(name) < PATH_MAX) ||
	       message_add(&attempt->why, "expected a file name");
}

/* clang-format off */
static const struct conversion conversions[] = {
	{ "SPEC", { "profile" },
	  WORDS("latency 15 ultra-latency 10 multi_ring_latency 7750", "latency",
		"throughput", "throughput", "none 0", "default"),
	  .note = "The specs for latency become `latency`, which gives way when threads outnumber cores" },
	{ "RX_POLL", { "spin" }, to_spin,
	  .note = "A poll counts as 1us, and -1 is `forever`. It holds for every kind of wait" },
	{ "SELECT_POLL", { "spin" }, to_spin,
	  .note = "It holds for every kind of wait, so the longer of this and `RX_POLL` is taken" },
	{ "SELECT_POLL_OS_RATIO", { "wait.kernel_interval" }, to_interval, .least_wins = true,
	  .note = "A poll counts as 1us. There is no equivalent of 0, for never" },
	{ "SELECT_SKIP_OS", { "wait.kernel_interval" }, to_interval, .least_wins = true,
	  .note = "A call counts as 1us. The shorter of this and `SELECT_POLL_OS_RATIO` is taken" },
	{ "OFFLOADED_SOCKETS", { "path" }, WORDS("0", "kernel", "1", "auto"),
	  .note = "0 is `kernel`. A rule can still send sockets fast, where VMA needs `thread_offload()`" },
	{ "EXCEPTION_HANDLING", { "on_fallback" }, WORDS("-2 -1 0", "nothing", "1 2 3", "log"),
	  .note = "1 to 3 are `log`. Keep `fail` for a rule, since it also cuts off every plain peer" },
	{ "TX_MAX_INLINE", { "rdma.inline_size" }, to_count, .note = "In bytes, up to 1K" },
	{ "TX_WRE", { "rdma.send_depth" }, to_count,
	  .note = "Rounded down to what is allowed. Each connection has its own queue, so less may do" },
	{ "RX_WRE", { "rdma.receive_depth", "rdma.datagram_depth" }, to_count,
	  .note = "Rounded down to what is allowed, for each TCP connection and for a device's UDP" },
	{ "TX_BUFS", { "ring_size" }, to_ring_size,
	  .note = "There is no shared pool. Each 200,000 buffers count as 1M for a connection, from 256K up" },
	{ "RX_BUFS", { "ring_size" }, to_ring_size,
	  .note = "Each 200,000 buffers count as 1M. The larger of this and `TX_BUFS` is taken" },
	{ "MEM_ALLOC_TYPE", { "memory.huge_pages" },
	  WORDS("0 1 anon anonymous contig", "false", "2 huge hugepages", "true"),
	  .note = "2 or `HUGE` is `true`. These are transparent huge pages, so none are reserved" },
	{ "INTERNAL_THREAD_AFFINITY", { "control.cpu", "rdma.thread_cpu" }, to_cpu,
	  .note = "The first CPU of the mask or list" },
	{ "TRACELEVEL", { "log.level" },
	  WORDS("none", "off", "panic 0 error 1 warn warning 2", "error",
		"info information 3 details", "info",
		"debug 4 fine func 5 finer func+ funcall func_all 6 all", "debug"),
	  .note = "Warnings count as `error`, and details as `info`" },
	{ "LOG_FILE", { "log.file" }, to_log_file,
	  .note = "`%d` becomes `%p`. A relative name starts at the settings' folder. It needs a `log.level`" },
	{ "APPLICATION_ID", .note = "It chooses the sections to import" },
	{ "CONFIG_FILE", .note = "Import that file too. `SHUNT_CONFIG` names the result" },
	{ "THREAD_MODE", .note = "Threads always work" },
	{ "FORK", .note = "`fork` and `exec` always work" },
	{ "CLOSE_ON_DUP2", .note = "`dup2` always works" },
	{ "STATS_FILE", .is_lost = true, .note = "`shunt stat --json PID` gives a running program's counts" },
	{ "INLINE_CONFIG", .is_lost = true,
	  .note = "XLIO's JSON names are not read. Give the variables that its README maps them to" },
};
/* clang-format on */

struct setting {
	const char *text;
	const struct conversion *row;
	const struct variable *variable;
};

static uint64_t amount_of(const struct option_spec *option, const struct setting *setting)
{
	struct message unused = { 0 };
	uint64_t amount = 0;

	scalar_parse(option, setting->text, &amount, &unused);
	return amount;
}

static void merge(struct import *import, const struct option_spec *option, struct setting *held,
		  struct setting offered)
{
	struct setting loser = *held;

	if (!held->text ||
	    (amount_of(option, &offered) > amount_of(option, held)) != offered.row->least_wins)
		*held = offered;
	else
		loser = offered;
	if (loser.text)
		import_remark(import, REMARK_NOTE, &loser.variable->place,
			      "%s has one value, which %s gives", option->name,
			      held->variable->name);
}

static void apply(struct import *import, const struct conversion *row,
		  const struct variable *variable, struct setting *settings)
{
	for (size_t i = 0; i < ARRAY_SIZE(row->options) && row->options[i]; i++) {
		const struct option_spec *option = option_find(&config_options, row->options[i]);
		struct attempt attempt = { import, row, option, .value = variable->value };

		if (!row->convert(&attempt)) {
			import_remark(import, REMARK_NO_EQUIVALENT, &variable->place, "%s",
				      attempt.why.text);
			return;
		}
		merge(import, option, &settings[option - config_options.rows],
		      (struct setting){ attempt.text, row, variable });
	}
}

static void convert(struct import *import, const struct variable *variable, const char *suffix,
		    struct setting *settings)
{
	const struct conversion *row = NULL;
	const struct place *place = &variable->place;

	for (size_t i = 0; i < ARRAY_SIZE(conversions); i++)
		if (strcmp(conversions[i].suffix, suffix) == 0)
			row = &conversions[i];
	if (!row && variable->is_expanded)
		import_remark(import, REMARK_NOTE, place,
			      "taken for a variable of the script's own");
	else if (!row)
		import_remark(import, REMARK_NO_EQUIVALENT, place,
			      "see shunt config --help for what can be tuned");
	else if (!*variable->value)
		import_remark(import, REMARK_NOTE, place, "it is empty, so Shunt's default holds");
	else if (strcmp(suffix, "CONFIG_FILE") == 0)
		import_remark_on_file(import, place, variable->value);
	else if (!variable->is_exact)
		import_remark(import, REMARK_LEFT_OUT, place,
			      "its value is known only when it runs; import again with it set");
	else if (row->convert)
		apply(import, row, variable, settings);
	else
		import_remark(import, row->is_lost ? REMARK_NO_EQUIVALENT : REMARK_NOTE, place,
			      "%s", row->note);
}

void convert_variables(FILE *out, struct import *import)
{
	struct setting settings[MAX_OPTIONS] = { 0 };

	for (size_t i = 0; i < import->variable_count; i++) {
		const struct variable *variable = &import->variables[i];
		const char *suffix = variable_suffix(variable->name);

		if (suffix && variable == variable_of_vma(import, suffix))
			convert(import, variable, suffix, settings);
		else if (!suffix && variable->is_exact && !variable->is_expanded)
			commands_note_mention(import, &variable->place, variable->value);
	}
	option_for_each(option, config_options) {
		const struct setting *setting = &settings[option - config_options.rows];

		if (!setting->text)
			continue;
		fputs("\n# From ", out);
		place_print(out, import, &setting->variable->place);
		fprintf(out, "\n# %s.\n%s = ", setting->row->note, option->name);
		describe_item(out, option, setting->text);
		fputs(";\n", out);
	}
}

void import_describe_variables(void)
{
	puts("| After `VMA_` or `XLIO_` | Shunt | How |\n|---|---|---|");
	for (size_t i = 0; i < ARRAY_SIZE(conversions); i++) {
		const struct conversion *row = &conversions[i];

		printf("| `%s` | %s", row->suffix, row->convert ? "" : "none");
		for (size_t j = 0; j < ARRAY_SIZE(row->options) && row->options[j]; j++)
			printf("%s`%s`", j ? ", " : "", row->options[j]);
		printf(" | %s |\n", row->note);
	}
}
