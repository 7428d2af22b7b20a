#include "base/folder.h"

#include "base/sys.h"

int folder_open(struct folder *folder, const char *path)
{
	folder->fd = (int)sys_call(SYS_openat, AT_FDCWD, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	folder->size = folder->offset = 0;
	return folder->fd;
}

const char *folder_next(struct folder *folder)
{
	const struct dirent64 *entry;

	if (folder->offset == folder->size) {
		folder->size = sys_call(SYS_getdents64, folder->fd, folder->entries,
					sizeof(folder->entries));
		folder->offset = 0;
	}
	if (folder->size <= 0)
		return NULL;
	entry = (const void *)(folder->entries + folder->offset);
	folder->offset += entry->d_reclen;
	return entry->d_name;
}
