#include "program.h"

#include <elf.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "cli.h"

#define MAX_INTERPRETER_DEPTH 4
#define MAX_SECTIONS 256

static bool find_on_path(const char *name, char path[PATH_MAX])
{
	const char *folders = getenv("PATH");

	if (strchr(name, '/'))
		return snprintf(path, PATH_MAX, "%s", name) < PATH_MAX;
	for (folders = folders ? folders : "/bin:/usr/bin";; folders++) {
		const int length = (int)strcspn(folders, ":");
		struct stat status;

		if (snprintf(path, PATH_MAX, "%.*s%s%s", length, folders, length ? "/" : "", name) <
			    PATH_MAX &&
		    !stat(path, &status) && S_ISREG(status.st_mode) && !access(path, X_OK))
			return true;
		folders += length;
		if (!*folders)
			return false;
	}
}

static bool read_at(int fd, void *buffer, size_t size, uint64_t offset)
{
	return pread(fd, buffer, size, (off_t)offset) == (ssize_t)size;
}

/* The loader ignores LD_PRELOAD for a program that gains privileges. */
static const char *privilege_obstacle(const char *path, const struct stat *status)
{
	struct statvfs mount;

	if ((!statvfs(path, &mount) && mount.f_flag & ST_NOSUID) ||
	    prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) == 1)
		return NULL;
	if (status->st_mode & S_ISUID && status->st_uid != getuid())
		return "is setuid, so the loader will ignore LD_PRELOAD";
	if (status->st_mode & S_ISGID && status->st_mode & S_IXGRP && status->st_gid != getgid())
		return "is setgid, so the loader will ignore LD_PRELOAD";
	if (getuid() && getxattr(path, "security.capability", NULL, 0) > 0)
		return "has file capabilities, so the loader will ignore LD_PRELOAD";
	return NULL;
}

static bool find_section(int fd, const Elf64_Ehdr *header, const char *wanted, Elf64_Shdr *section)
{
	Elf64_Shdr names;

	if (!read_at(fd, &names, sizeof(names),
		     header->e_shoff + header->e_shstrndx * sizeof(names)))
		return false;
	for (size_t i = 0; i < min_size(header->e_shnum, MAX_SECTIONS); i++) {
		char name[32] = "";

		if (!read_at(fd, section, sizeof(*section), header->e_shoff + i * sizeof(*section)))
			return false;
		read_at(fd, name, sizeof(name) - 1, names.sh_offset + section->sh_name);
		if (strcmp(name, wanted) == 0)
			return true;
	}
	return false;
}

static const char *loader_obstacle(int fd, const Elf64_Ehdr *header, const char *path)
{
	Elf64_Phdr segment;

	for (size_t i = 0; i < header->e_phnum; i++) {
		char loader[256] = "";

		if (!read_at(fd, &segment, sizeof(segment), header->e_phoff + i * sizeof(segment)))
			return NULL;
		if (segment.p_type != PT_INTERP)
			continue;
		read_at(fd, loader, min_size(segment.p_filesz, sizeof(loader) - 1),
			segment.p_offset);
		return strstr(loader, "ld-musl")
			       ? "is linked against musl, and the library against glibc"
			       : NULL;
	}
	/* The loader has none of its own, and may be run by name. */
	if (strncmp(basename(path), "ld-linux", 8) == 0 || strcmp(basename(path), "ld.so") == 0)
		return NULL;
	return "is statically linked, so it cannot load the library";
}

static void examine_elf(struct program *program, int fd, const char *path)
{
	Elf64_Ehdr header;
	Elf64_Shdr section;

	if (!read_at(fd, &header, sizeof(header), 0) ||
	    memcmp(header.e_ident, ELFMAG, SELFMAG) != 0)
		return;
	if (header.e_ident[EI_CLASS] != ELFCLASS64) {
		program->obstacle = "is a 32-bit program, so it cannot load the library";
		return;
	}
	if (find_section(fd, &header, ".go.buildinfo", &section) ||
	    find_section(fd, &header, ".note.go.buildid", &section))
		program->obstacle = "is a Go program, whose system calls bypass libc";
	else
		program->obstacle = loader_obstacle(fd, &header, path);
}

/* For a script, replaces the path with its interpreter's. */
static bool follow_interpreter(int fd, char path[PATH_MAX])
{
	char line[256] = "", *rest;
	const char *interpreter;

	if (pread(fd, line, sizeof(line) - 1, 0) < 2 || memcmp(line, "#!", 2) != 0)
		return false;
	interpreter = strtok_r(line + 2, " \t\n", &rest);
	snprintf(path, PATH_MAX, "%s", interpreter ? interpreter : "");
	return true;
}

struct program program_examine(const char *name)
{
	struct program program = { 0 };
	bool is_script = true;
	char path[PATH_MAX];

	if (!find_on_path(name, path))
		return program;
	for (int depth = 0; is_script && depth <= MAX_INTERPRETER_DEPTH; depth++) {
		struct stat status;
		int fd;

		if (stat(path, &status) || !S_ISREG(status.st_mode))
			return program;
		/* A program may be executable without being readable. */
		fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
		is_script = follow_interpreter(fd, path);
		if (!is_script)
			program.obstacle = privilege_obstacle(path, &status);
		if (!is_script && !program.obstacle)
			examine_elf(&program, fd, path);
		if (fd >= 0)
			close(fd);
	}
	return program;
}
