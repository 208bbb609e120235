/* The keeper's own process; see lib/keeper/client.h. The library starts it, and users never do. */
#include <dirent.h>
#include <poll.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "core/error.h"
#include "core/lifetime/reap.h"
#include "core/os/file-lock.h"
#include "core/os/wait.h"
#include "core/util.h"
#include "keeper/socket.h"

/* What is kept for one segment. */
struct ward {
    struct ward *next;
    uint64_t id;
    int segment; /* A description with no lock, so it does not count as a holder. */
    int memory;
    char *pinned;
    uint64_t pinned_size, locked_size;
};

struct keeper {
    const char *ns;
    int claim, socket;
    struct tsm_file claim_file;
    struct ward *wards;
};

static struct ward *find_ward(const struct keeper *keeper, uint64_t id)
{
    struct ward *ward = keeper->wards;
    while (ward && ward->id != id)
        ward = ward->next;
    return ward;
}

static int adopt(struct keeper *keeper, const struct tsm_letter *letter, struct ward **out)
{
    if ((*out = find_ward(keeper, letter->body.id)))
        return 0;
    TSM_AUTO_CLOSE int segment = tsm_file_reopen(letter->fds[TSM_SEGMENT_FD], O_RDONLY);
    TSM_TRY(segment);
    if (!(*out = malloc(sizeof(**out))))
        return -ENOMEM;
    **out = (struct ward){.next = keeper->wards,
                          .id = letter->body.id,
                          .segment = tsm_take_fd(&segment),
                          .memory = -1};
    keeper->wards = *out;
    return 0;
}

static bool is_needed(const struct ward *ward)
{
    struct stat status;
    if (ward->memory < 0 && !ward->pinned)
        return false;
    /* In this order: an opener takes its hold before it checks that the name is still there. */
    return fstat(ward->segment, &status) < 0 || status.st_nlink > 0 || tsm_is_held(ward->segment);
}

static void drop_needless_wards(struct keeper *keeper)
{
    for (struct ward **link = &keeper->wards, *ward; (ward = *link);) {
        if (is_needed(ward)) {
            link = &ward->next;
            continue;
        }
        *link = ward->next;
        if (ward->pinned)
            munmap(ward->pinned, ward->pinned_size);
        tsm_close_fd(&ward->memory);
        tsm_close_fd(&ward->segment);
        free(ward);
    }
}

static int deposit(struct keeper *keeper, struct tsm_letter *letter)
{
    struct ward *ward;
    TSM_TRY(adopt(keeper, letter, &ward));
    if (ward->memory < 0)
        ward->memory = tsm_take_fd(&letter->fds[TSM_MEMORY_FD]);
    return 0;
}

static int pin(struct keeper *keeper, const struct tsm_letter *letter)
{
    struct ward *ward;
    struct tsm_file file;
    TSM_TRY(adopt(keeper, letter, &ward));
    if (ward->pinned)
        return 0;
    TSM_TRY(tsm_file_describe(ward->segment, &file));
    struct tsm_segment segment = {.fd = ward->segment};
    void *pages;
    TSM_TRY(tsm_segment_map(&segment, 0, file.size, false, &pages));
    /* This settles the limit at once. lock_some_pages() does the slow part between letters. */
    if (mlock2(pages, file.size, MLOCK_ONFAULT) < 0) {
        int code = -errno;
        munmap(pages, file.size);
        return code;
    }
    ward->pinned = pages;
    ward->pinned_size = file.size;
    return 0;
}

static int carry_out(struct keeper *keeper, struct tsm_letter *letter, struct tsm_letter *reply)
{
    const struct ward *ward = find_ward(keeper, letter->body.id);
    struct rlimit memlock;
    switch (letter->body.request) {
    case TSM_TIDY:
        drop_needless_wards(keeper);
        return 0;
    case TSM_DEPOSIT:
        return letter->fd_count > TSM_MEMORY_FD ? deposit(keeper, letter) : -EINVAL;
    case TSM_WITHDRAW:
        if (!ward || ward->memory < 0)
            return -ENODATA;
        reply->fds[reply->fd_count++] = ward->memory;
        return 0;
    case TSM_PIN:
        getrlimit(RLIMIT_MEMLOCK, &memlock);
        reply->body.detail = memlock.rlim_cur;
        drop_needless_wards(keeper); /* They may be what uses the limit up. */
        return letter->fd_count > TSM_SEGMENT_FD ? pin(keeper, letter) : -EINVAL;
    case TSM_IS_PINNED:
        return ward && ward->pinned ? 0 : -ENODATA;
    default:
        return -EINVAL;
    }
}

static void answer_letter(struct keeper *keeper)
{
    struct tsm_letter letter = {0}, reply = {.body.id = keeper->claim_file.id};
    int code = tsm_post_receive(keeper->socket, &letter);
    if (letter.fd_count == 0)
        return;
    reply.body.code = code < 0 ? code : carry_out(keeper, &letter, &reply);
    /* The letter's descriptors keep memory alive, so they go before the sender hears back. */
    TSM_AUTO_CLOSE int sender = tsm_take_fd(&letter.fds[TSM_REPLY_FD]);
    tsm_letter_close_fds(&letter);
    tsm_post_send(sender, &reply);
    /* Each new version of weights frees the old ones, however fast they come. */
    if (letter.body.request == TSM_DEPOSIT)
        drop_needless_wards(keeper);
}

/* Whether there were any left to lock. */
static bool lock_some_pages(const struct keeper *keeper)
{
    struct ward *ward = keeper->wards;
    while (ward && ward->locked_size == ward->pinned_size)
        ward = ward->next;
    if (!ward)
        return false;
    uint64_t size = tsm_min(8 * TSM_MIB, ward->pinned_size - ward->locked_size);
    mlock(ward->pinned + ward->locked_size, size);
    ward->locked_size += size;
    return true;
}

static void answer_until(struct keeper *keeper, int64_t until)
{
    struct pollfd waiting = {.fd = keeper->socket, .events = POLLIN};
    for (int64_t now; (now = tsm_now()) < until;) {
        int wait = lock_some_pages(keeper) ? 0 : (int)((until - now) / TSM_MILLISECOND) + 1;
        if (poll(&waiting, 1, wait) > 0)
            answer_letter(keeper);
    }
}

/* Whether there is anything left to watch. */
static bool sweep(struct keeper *keeper)
{
    struct tsm_reaping tally = {0};
    tsm_reap_namespace(keeper->ns, &tally);
    drop_needless_wards(keeper);
    return tally.mortal > 0 || keeper->wards;
}

static void close_post(struct keeper *keeper)
{
    tsm_close_fd(&keeper->socket);
    tsm_post_remove(keeper->ns, keeper->claim);
    tsm_close_fd(&keeper->claim);
}

static void keep(struct keeper *keeper)
{
    tsm_file_describe(keeper->claim, &keeper->claim_file);
    /* The starter is about to create something, so the first sweep decides nothing. */
    sweep(keeper);
    int64_t from = tsm_now() + TSM_TICK_PERIOD / 4;
    do {
        answer_until(keeper, tsm_next_tick(from));
        from = tsm_now();
    } while (sweep(keeper) && tsm_post_is_current(keeper->claim));
    close_post(keeper);
}

static void raise_limit(int resource)
{
    struct rlimit limit;
    getrlimit(resource, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(resource, &limit);
}

/* close_range() needs Linux 5.9, and `ulimit -n` may be a billion, so they are listed. */
static void close_inherited_fds(void)
{
    close(TSM_POST_SOCKET_FD + 1); /* The listing needs one free. */
    DIR *folder = opendir("/proc/self/fd");
    if (!folder)
        return;
    for (const struct dirent *entry; (entry = readdir(folder));) {
        int fd = (int)strtol(entry->d_name, NULL, 10);
        if (fd > TSM_POST_SOCKET_FD && fd != dirfd(folder))
            close(fd);
    }
    closedir(folder);
}

int main(int argc, char **argv)
{
    struct keeper keeper = {.claim = TSM_POST_CLAIM_FD, .socket = TSM_POST_SOCKET_FD};
    struct stat status;
    if (argc != 2 || fstat(keeper.socket, &status) < 0 || !S_ISSOCK(status.st_mode) ||
        chdir("/") < 0) {
        fputs("tenshm-keeper: the tenshm library starts this program when it needs it\n", stderr);
        return 2;
    }
    close_inherited_fds();
    raise_limit(RLIMIT_NOFILE);
    raise_limit(RLIMIT_MEMLOCK);
    keeper.ns = argv[1];

    /* One more sweep after leaving finds whatever was created while we still seemed to be there. */
    do
        keep(&keeper);
    while (sweep(&keeper) && tsm_post_open(keeper.ns, &keeper.claim, &keeper.socket) == 0);
    return 0;
}
