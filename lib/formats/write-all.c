#include "formats/write-all.h"

#include <sys/stat.h>

#include "core/error.h"
#include "core/util.h"

static bool is_too_large(int fd, size_t size, off_t offset)
{
    struct stat status;
    off_t start = offset < 0 ? lseek(fd, 0, SEEK_CUR) : offset;
    return start >= 0 && tsm_check_file_size((uint64_t)start + size) < 0 &&
           fstat(fd, &status) == 0 && S_ISREG(status.st_mode);
}

bool tsm_write_all(int fd, const void *bytes, size_t size, off_t offset)
{
    if (is_too_large(fd, size, offset))
        return false;
    for (size_t done = 0; done < size;) {
        const char *rest = (const char *)bytes + done;
        ssize_t count = offset < 0 ? write(fd, rest, size - done)
                                   : pwrite(fd, rest, size - done, offset + (off_t)done);
        if (count < 0 && errno != EINTR)
            return false;
        if (count > 0)
            done += (size_t)count;
    }
    return true;
}
