/* Writes a whole buffer, despite short writes and signals. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/*
 * Write all `size` bytes at `offset`, or at the file's position if `offset` is negative. Returns
 * false and sets errno on failure. Going past RLIMIT_FSIZE gives EFBIG, and not SIGXFSZ.
 */
bool tsm_write_all(int fd, const void *bytes, size_t size, off_t offset);
