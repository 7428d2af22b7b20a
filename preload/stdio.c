/*
 * Stdio reads and writes inside libc, through two entries of the table of functions that all its
 * file streams share. Those are pointed here, so that a stream follows its descriptor, whatever
 * that comes to be.
 */
#include "wrap.h"

#include <execinfo.h>
#include <link.h>
#include <stdarg.h>
#include <string.h>

#include "base/sys.h"
#include "calls/tcp.h"
#include "process/descriptor.h"
#include "process/process.h"

/* The length of glibc's struct _IO_jump_t, and its flag for a stream that leaves its file open. */
#define JUMP_COUNT 21
#define FLAGS2_NOCLOSE 32

/* NOLINTBEGIN(bugprone-reserved-identifier): libc's. */
extern const any_function _IO_file_jumps[JUMP_COUNT], _IO_wfile_jumps[JUMP_COUNT];
ssize_t _IO_file_read(FILE *stream, void *buffer, ssize_t size);
ssize_t _IO_file_write(FILE *stream, const void *buffer, ssize_t size);
/* NOLINTEND(bugprone-reserved-identifier) */

static bool is_socket(int fd)
{
	bool result;

	KEEPING_ERRNO(result = file_is_socket(file_peek(fd)));
	return result;
}

/* Returns how much it wrote, which is short only after an error. */
static size_t write_all(int fd, const char *bytes, size_t size)
{
	size_t done = 0;

	for (ssize_t sent = 0; done < size && sent >= 0; done += sent > 0 ? (size_t)sent : 0)
		sent = write(fd, bytes + done, size - done);
	return done;
}

static ssize_t read_stream(FILE *stream, void *buffer, ssize_t size)
{
	return is_socket(stream->_fileno) ? read(stream->_fileno, buffer, (size_t)size)
					  : _IO_file_read(stream, buffer, size);
}

static ssize_t write_stream(FILE *stream, const void *buffer, ssize_t size)
{
	ssize_t done;

	if (!is_socket(stream->_fileno))
		return _IO_file_write(stream, buffer, size);
	done = (ssize_t)write_all(stream->_fileno, buffer, (size_t)size);
	if (done < size)
		stream->_flags |= _IO_ERR_SEEN;
	return done;
}

/* Whether the loader made the page read-only after relocating it. */
static int is_protected(struct dl_phdr_info *object, size_t size, void *page)
{
	(void)size;
	for (size_t i = 0; i < object->dlpi_phnum; i++) {
		const ElfW(Phdr) *header = &object->dlpi_phdr[i];
		const uintptr_t end = object->dlpi_addr + header->p_vaddr + header->p_memsz;
		const uintptr_t last = (uintptr_t)page + (uintptr_t)getpagesize() - 1;

		if (header->p_type == PT_GNU_RELRO && last >= end - header->p_memsz && last < end)
			return true;
	}
	return false;
}

static bool replace(const any_function *jumps, any_function from, any_function to)
{
	for (any_function *entry = (any_function *)jumps; entry < jumps + JUMP_COUNT; entry++) {
		if (*entry == from) {
			*entry = to;
			return true;
		}
	}
	return false;
}

static bool redirect(const any_function *jumps)
{
	return replace(jumps, (any_function)_IO_file_read, (any_function)read_stream) &&
	       replace(jumps, (any_function)_IO_file_write, (any_function)write_stream);
}

/* libc keeps all such tables side by side, so one change of protection serves both. */
static bool redirect_streams(void)
{
	const size_t page_size = (size_t)getpagesize();
	const bool wide_is_first = (uintptr_t)_IO_wfile_jumps < (uintptr_t)_IO_file_jumps;
	const char *first = (const char *)(wide_is_first ? _IO_wfile_jumps : _IO_file_jumps);
	const char *end =
		(const char *)((wide_is_first ? _IO_file_jumps : _IO_wfile_jumps) + JUMP_COUNT);
	char *page = (char *)first - (uintptr_t)first % page_size;
	bool redirected;

	if (sys_call(SYS_mprotect, page, end - page, PROT_READ | PROT_WRITE))
		return false;
	redirected = redirect(_IO_file_jumps) && redirect(_IO_wfile_jumps);
	for (; page < end; page += page_size)
		if (dl_iterate_phdr(is_protected, page))
			sys_call(SYS_mprotect, page, page_size, PROT_READ);
	return redirected;
}

__attribute__((constructor)) static void start(void)
{
	process_start();
	if (process_is_tracking() && !redirect_streams())
		KEEPING_ERRNO(process_bar(BLOCKER_STDIO));
}

EXPORT FILE *fdopen(int fd, const char *mode)
{
	const bool reads = mode[0] == 'r' || strchr(mode, '+');
	const bool writes = mode[0] != 'r' || strchr(mode, '+');

	KEEPING_ERRNO(descriptor_use_stdio(fd, (reads ? POLLIN : 0U) | (writes ? POLLOUT : 0U)));
	return REAL(fdopen)(fd, mode);
}

EXPORT int fclose(FILE *stream)
{
	const int fd = MAYBE_NULL(stream) ? stream->_fileno : -1;
	const pid_t child = shell_forget_stream(stream);
	bool concerns_shunt;
	int result, error = 0;

	descriptor_prepare_close();
	KEEPING_ERRNO(concerns_shunt = descriptor_close_concerns_shunt(fd) &&
				       !(stream->_flags2 & FLAGS2_NOCLOSE));
	/* What the stream holds is written while the descriptor is still known. */
	if (concerns_shunt)
		stream->_flags2 |= FLAGS2_NOCLOSE;
	result = REAL(fclose)(stream);
	if (concerns_shunt)
		KEEPING_ERRNO(error = descriptor_close(fd));
	if (child)
		return shell_wait(child) ?: result;
	return error ? (int)with_errno(error) : result;
}

/* libc moves the new file onto the stream's number unseen, so a socket leaves it beforehand. */
static void vacate(FILE *stream)
{
	const int fd = stream->_fileno;
	int placeholder;

	descriptor_prepare_close();
	if (!descriptor_close_concerns_shunt(fd))
		return;
	fflush(stream);
	/* Like a socket, it cannot be opened again by a call without a path. */
	placeholder = (int)sys_call(SYS_eventfd2, 0, O_CLOEXEC);
	if (placeholder >= 0) {
		descriptor_opened(placeholder);
		dup2(placeholder, fd);
		close(placeholder);
	}
}

EXPORT FILE *freopen(const char *path, const char *mode, FILE *stream)
{
	KEEPING_ERRNO(vacate(stream));
	stream = REAL(freopen)(path, mode, stream);
	if (stream)
		descriptor_opened(stream->_fileno);
	return stream;
}
ALSO_KNOWN_AS(freopen, freopen64);

/* It writes with an inner writev, for as long as that takes. */
EXPORT void backtrace_symbols_fd(void *const *addresses, int count, int fd)
{
	KEEPING_ERRNO(tcp_hold(fd, POLLOUT, BLOCKER_KERNEL_CALL, FOREVER));
	REAL(backtrace_symbols_fd)(addresses, count, fd);
}

/* NOLINTNEXTLINE(bugprone-reserved-identifier): libc's. */
int __vasprintf_chk(char **text, int flag, const char *format, va_list arguments);

EXPORT int __vdprintf_chk(int fd, int flag, const char *format, va_list arguments)
{
	char *text;
	int length;

	if (!is_socket(fd))
		return REAL(__vdprintf_chk)(fd, flag, format, arguments);
	length = __vasprintf_chk(&text, flag, format, arguments);
	if (length < 0)
		return length;
	if (write_all(fd, text, (size_t)length) < (size_t)length)
		length = -1;
	KEEPING_ERRNO(free(text));
	return length;
}

EXPORT int vdprintf(int fd, const char *format, va_list arguments)
{
	return __vdprintf_chk(fd, 0, format, arguments);
}

WRAPPER(int, __dprintf_chk, int fd, int flag, const char *format, ...)
{
	va_list arguments;
	int length;

	va_start(arguments, format);
	length = __vdprintf_chk(fd, flag, format, arguments);
	va_end(arguments);
	return length;
}

EXPORT int dprintf(int fd, const char *format, ...)
{
	va_list arguments;
	int length;

	va_start(arguments, format);
	length = __vdprintf_chk(fd, 0, format, arguments);
	va_end(arguments);
	return length;
}
