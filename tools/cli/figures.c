#include "figures.h"

#include <stdlib.h>
#include <string.h>

#include "cli.h"

static int compare_numbers(const void *a, const void *b)
{
	const double first = *(const double *)a, second = *(const double *)b;

	return (first > second) - (first < second);
}

/* Frees them. */
static double take_median(double *numbers, size_t count)
{
	double median;

	if (!count)
		return 0;
	qsort(numbers, count, sizeof(*numbers), compare_numbers);
	median = (numbers[(count - 1) / 2] + numbers[count / 2]) / 2;
	free(numbers);
	return median;
}

double figures_median(const double *figures, size_t count)
{
	double *copy = NULL;
	size_t copied = 0;

	for (size_t i = 0; i < count; i++)
		*APPEND(copy, copied) = figures[i];
	return take_median(copy, copied);
}

double figures_ratio(const double *above, const double *below, size_t count)
{
	double *ratios = NULL;
	size_t kept = 0;

	for (size_t i = 0; i < count; i++)
		if (above[i] > 0 && below[i] > 0)
			*APPEND(ratios, kept) = above[i] / below[i];
	return take_median(ratios, kept);
}

struct message format_number(double number)
{
	const double size = number < 0 ? -number : number;
	struct message text = { 0 };

	message_add(&text, "%.*f", (size < 99.95) + (size < 9.995) + (size < 0.0995), number);
	return text;
}

struct message format_amount(double amount, const char *unit)
{
	static const char *const times[] = { "ns", "us", "ms", "s" },
				 *const sizes[] = { "B", "KiB", "MiB", "GiB" },
				 *const prefixes[] = { "", "k", "M", "G" };
	const bool is_time = !strcmp(unit, times[0]), is_size = !strcmp(unit, sizes[0]);
	struct message text = { 0 };
	size_t power = 0;

	for (; (amount >= 999.5 || amount <= -999.5) && power + 1 < ARRAY_SIZE(times); power++)
		amount /= is_size ? 1024 : 1000;
	if (power)
		text = format_number(amount);
	else
		message_add(&text, "%.0f", amount);
	if (is_time || is_size)
		message_add(&text, " %s", (is_time ? times : sizes)[power]);
	else if (power || *unit)
		message_add(&text, " %s%s", prefixes[power], unit);
	return text;
}
