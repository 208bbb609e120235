/* Measuring what a test uses: files in /dev/shm, private memory, and mappings. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* Files in the test's namespace, hidden ones too, and the memory that they take. */
size_t namespace_files(void);
uint64_t namespace_bytes(void);

/* The anonymous memory that a process has in RAM. */
uint64_t private_bytes(pid_t pid);

/* Whether a library whose path contains `text` is mapped in this process. */
bool has_mapped(const char *text);
bool process_has_mapped(pid_t process, const char *text);
