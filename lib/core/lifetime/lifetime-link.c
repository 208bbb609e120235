#include "core/lifetime/lifetime-link.h"

#include "core/error.h"

struct search {
    const struct tsm_file *file;
    struct tsm_anchors found;
};

static int note_if_anchor(void *context, const struct tsm_name *name)
{
    struct search *search = context;
    uint64_t number;
    if (tsm_name_is_anchor(name, &number) && tsm_file_is_at(search->file, name->path))
        search->found = (struct tsm_anchors){search->found.count + 1, number};
    return 0;
}

struct tsm_anchors tsm_anchors_of(const struct tsm_name *sibling, const struct tsm_file *file)
{
    struct search search = {file, {.number = file->id}};
    struct tsm_name name;
    if (file->stray_bit) {
        tsm_name_beside(sibling, &name, ".");
        tsm_name_each_like(&name, note_if_anchor, &search);
    } else {
        tsm_name_of_anchor(sibling, file->id, &name);
        search.found.count = tsm_file_is_at(file, name.path);
    }
    return search.found;
}

int tsm_anchor(const struct tsm_name *sibling, int fd, uint64_t *number)
{
    struct tsm_file file;
    TSM_TRY(tsm_file_describe(fd, &file));
    for (*number = tsm_anchors_of(sibling, &file).number;;) {
        struct tsm_name name;
        tsm_name_of_anchor(sibling, *number, &name);
        if (tsm_file_link(fd, name.path) == 0)
            return 0;
        if (errno != EEXIST)
            return tsm_fail_errno("cannot create %s", name.path);
        if (tsm_file_is_at(&file, name.path))
            return 0;
        /* The bit comes first, so that no reaper takes the new link for a loan. */
        struct stat status;
        if (fstat(fd, &status) < 0 || fchmod(fd, (status.st_mode & ALLPERMS) | TSM_STRAY_BIT) < 0)
            return tsm_fail_errno("cannot set the mode of '%s'", sibling->text);
        TSM_TRY(tsm_random(number));
    }
}
