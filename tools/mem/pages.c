/*
 * Two things that smaps does not say: which pages a forked child has copied, and how much anonymous
 * memory holds a library's variables.
 */
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <string.h>

#include "core/util.h"
#include "mem.h"

#define PAGE_PRESENT ((uint64_t)1 << 63)
#define PAGE_OF_FILE ((uint64_t)1 << 61)
#define PAGE_EXCLUSIVE ((uint64_t)1 << 56)

enum {
    PAGES_AT_ONCE = 4096,
    /*
     * A sanitizer reserves terabytes, which would take too long to scan. If a range is more than
     * this many times as large as its private memory, its copies are counted as heap.
     */
    MAX_SPARSENESS = 1 << 14,
};

static bool read_pages(FILE *pagemap, uint64_t first, uint64_t count, uint64_t *entries)
{
    size_t size = count * sizeof(*entries);
    return pagemap && pread(fileno(pagemap), entries, size, (off_t)(first * sizeof(*entries))) ==
                          (ssize_t)size;
}

static bool is_anonymous(uint64_t entry)
{
    return (entry & (PAGE_PRESENT | PAGE_OF_FILE)) == PAGE_PRESENT;
}

int64_t mem_count_copies(const struct mem_process *child, uint64_t start, uint64_t end,
                         int64_t private)
{
    if ((end - start) / MAX_SPARSENESS > (uint64_t) private)
        return 0;
    TSM_CLEANUP(fclose_pointer) FILE *childs = proc_open(child->pid, "pagemap");
    TSM_CLEANUP(fclose_pointer) FILE *parents = proc_open(child->parent, "pagemap");
    uint64_t page = tsm_page_size(), unseen = (uint64_t) private / page, copies = 0;
    for (uint64_t first = start / page; first < end / page && unseen > 0; first += PAGES_AT_ONCE) {
        uint64_t mine[PAGES_AT_ONCE], theirs[PAGES_AT_ONCE];
        uint64_t count = tsm_min(PAGES_AT_ONCE, end / page - first);
        if (!read_pages(childs, first, count, mine) || !read_pages(parents, first, count, theirs))
            break;
        for (uint64_t i = 0; i < count && unseen > 0; i++) {
            if (is_anonymous(mine[i]) && mine[i] & PAGE_EXCLUSIVE) {
                unseen--;
                copies += is_anonymous(theirs[i]);
            }
        }
    }
    return (int64_t)(copies * page);
}

uint64_t mem_bss_size(pid_t pid, const char *library)
{
    char path[PATH_MAX + 32];
    snprintf(path, sizeof(path), "/proc/%d/root%s", pid, library);
    TSM_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    ElfW(Ehdr) header;
    ElfW(Phdr) segments[32];
    if (fd < 0 || pread(fd, &header, sizeof(header), 0) != sizeof(header) ||
        memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_phentsize != sizeof(*segments))
        return 0;
    ssize_t got = pread(fd, segments, sizeof(segments), (off_t)header.e_phoff);
    uint64_t size = 0, page = tsm_page_size();
    for (size_t i = 0; got > 0 && i < tsm_min(header.e_phnum, got / sizeof(*segments)); i++)
        if (segments[i].p_type == PT_LOAD && segments[i].p_memsz > segments[i].p_filesz)
            size =
                tsm_max(size, tsm_round_up(segments[i].p_vaddr + segments[i].p_memsz, page) -
                                  tsm_round_up(segments[i].p_vaddr + segments[i].p_filesz, page));
    return size;
}
