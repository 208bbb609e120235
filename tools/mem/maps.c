/* Reading /proc/PID/smaps, and sorting each mapping into one of the parts in enum mem_part. */
#include <limits.h>
#include <string.h>

#include "core/util.h"
#include "mem.h"

struct mapping {
    uint64_t start, end;
    bool shared, writable;
    char path[PATH_MAX];
    struct mem_amount amount;
    int64_t anonymous;
};

/* The first of these that a mapping's path starts with decides. */
static const struct {
    const char *prefix;
    enum mem_part part;
} rules[] = {
    {"[heap]", MEM_HEAP},
    {"[stack", MEM_HEAP},
    {"[anon:", MEM_HEAP},
    {"/dev/nvidia", MEM_DRIVER},
    {"/dev/nvgpu/", MEM_DRIVER},
    {"/dev/nvhost", MEM_DRIVER},
    {"/dev/nvmap", MEM_DRIVER},
    {"/dev/dxg", MEM_DRIVER},
    {"/dev/shm/", MEM_SHARED_SEGMENTS},
    {"/dev/zero", MEM_SHARED_SEGMENTS},
    {"/memfd:", MEM_SHARED_SEGMENTS},
    {"/SYSV", MEM_SHARED_SEGMENTS},
    {"[anon_shmem:", MEM_SHARED_SEGMENTS},
    {"/dev/", MEM_UNATTRIBUTED},
};

static const char *const cuda_libraries[] = {
    "libcuda",   "libcublas", "libcudnn",   "libcufft",  "libcufile",  "libcupti",  "libcurand",
    "libcusolv", "libcuspar", "libcutens",  "libnccl",   "libnvidia-", "libnvJit",  "libnvrtc",
    "libnvshm",  "libnvTool", "libnvinfer", "libnvperf", "libnpp",     "libnvjpeg", NULL,
};

static const char *const framework_names[] = {
    "/torch/",        "/libtorch", "/libc10",       "/torchvision", "/triton/", "/tensorflow",
    "/libtensorflow", "/jaxlib/",  "/jax_plugins/", "onnxruntime",  "/cupy",    NULL,
};

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static enum mem_part classify_file(const char *path)
{
    const char *name = strrchr(path, '/') + 1;
    if (!strstr(name, ".so"))
        return MEM_OTHER_FILES;
    for (const char *const *prefix = cuda_libraries; *prefix; prefix++)
        if (starts_with(name, *prefix))
            return MEM_CUDA_LIBRARIES;
    for (const char *const *text = framework_names; *text; text++)
        if (strstr(path, *text))
            return MEM_FRAMEWORK_LIBRARIES;
    return MEM_OTHER_FILES;
}

static enum mem_part classify(const char *path)
{
    for (size_t i = 0; i < TSM_COUNT(rules); i++)
        if (starts_with(path, rules[i].prefix))
            return rules[i].part;
    if (path[0] == '/')
        return classify_file(path);
    return path[0] ? MEM_UNATTRIBUTED : MEM_HEAP;
}

/*
 * In a process with CUDA, shared anonymous memory may be the driver's pinned buffers or the
 * program's own. There is no way to tell.
 */
static bool may_be_pinned(const struct mem_process *process, const struct mapping *mapping)
{
    return process->started_cuda && starts_with(mapping->path, "/dev/zero");
}

/* Move private bytes from one amount to another. */
static void split_off(struct mem_amount *from, struct mem_amount *to, int64_t bytes)
{
    struct mem_amount moved = {bytes, bytes, bytes, bytes};
    mem_amount_add(from, &moved, -1);
    mem_amount_add(to, &moved, 1);
}

/*
 * A library's zeroed variables (its bss) are an anonymous mapping just after its data, and cuBLAS
 * writes to many as it loads. Count them as the library's and not as heap. The kernel may have
 * merged that mapping with a neighbour, so move only the bytes that must be the library's.
 */
static void split_off_bss(struct mem_process *process, const struct mapping *mapping,
                          const struct mapping *before, struct mem_amount *amount)
{
    if (before->end != mapping->start || !before->writable)
        return;
    enum mem_part owner = classify(before->path);
    if (owner != MEM_CUDA_LIBRARIES && owner != MEM_FRAMEWORK_LIBRARIES)
        return;
    uint64_t size = mapping->end - mapping->start;
    int64_t beyond = (int64_t)(size - tsm_min(size, mem_bss_size(process->pid, before->path)));
    if (amount->rss <= beyond)
        return;
    double share = (double)(amount->rss - beyond) / (double)amount->rss;
    struct mem_amount moved = {amount->rss - beyond, (int64_t)(share * (double)amount->pss),
                               (int64_t)(share * (double)amount->private),
                               (int64_t)(share * (double)amount->own)};
    mem_amount_add(amount, &moved, -1);
    mem_amount_add(&process->usage.parts[owner], &moved, 1);
}

static void add_to_parts(struct mem_process *process, const struct mapping *mapping,
                         const struct mapping *before)
{
    struct mem_amount amount = mapping->amount, *parts = process->usage.parts;
    if (amount.rss == 0)
        return;
    bool pinned = may_be_pinned(process, mapping);
    enum mem_part part = pinned ? MEM_UNATTRIBUTED : classify(mapping->path);
    bool all_own = pinned || part == MEM_DRIVER || amount.private < mapping->anonymous;
    amount.own = all_own ? amount.private : mapping->anonymous;
    /* What is written to a copy-on-write view of a segment is the writer's alone. */
    if (part == MEM_SHARED_SEGMENTS)
        split_off(&amount, &parts[MEM_HEAP], amount.own);
    if (process->forked && !mapping->shared && amount.own > 0)
        split_off(&amount, &parts[MEM_FORK_COPIES],
                  mem_count_copies(process, mapping->start, mapping->end, amount.own));
    if (!mapping->path[0]) {
        split_off_bss(process, mapping, before, &amount);
        if (amount.rss > process->largest_block)
            process->largest_block = amount.rss;
    }
    mem_amount_add(&parts[part], &amount, 1);
}

/* Parse a mapping's first line: "START-END PERMISSIONS OFFSET DEVICE INODE   PATH". */
static void begin_mapping(const char *line, struct mapping *mapping)
{
    char *at;
    mapping->start = strtoull(line, &at, 16);
    mapping->end = strtoull(at + (*at == '-'), &at, 16);
    mapping->writable = at[strnlen(at, strlen(" r"))] == 'w';
    mapping->shared = at[strnlen(at, strlen(" rwx"))] == 's';
    for (int field = 0; field < 4; field++) {
        at += strspn(at, " ");
        at += strcspn(at, " \n");
    }
    at += strspn(at, " ");
    snprintf(mapping->path, sizeof(mapping->path), "%.*s", (int)strcspn(at, "\n"), at);
    mapping->amount = (struct mem_amount){0};
    mapping->anonymous = 0;
}

size_t mem_read_mappings(FILE *smaps, struct mem_process *process)
{
    struct mapping last_two[2] = {0};
    size_t count = 0;
    TSM_AUTO_FREE char *line = NULL;
    for (size_t capacity = 0; getline(&line, &capacity, smaps) > 0;) {
        struct mapping *mapping = &last_two[count % 2];
        if (line[0] < 'A' || line[0] > 'Z') {
            begin_mapping(line, mapping);
        } else if (starts_with(line, "VmFlags:")) { /* This is a mapping's last line. */
            const struct mapping *before = &last_two[(count + 1) % 2];
            /* A mapping that grows between two reads of the file is listed again. */
            if (mapping->start < before->end)
                continue;
            add_to_parts(process, mapping, before);
            if (strstr(line, " dc") && classify(mapping->path) == MEM_DRIVER)
                process->maps_gpu_itself = true;
            count++;
        } else {
            proc_add_field(line, "Rss:", &mapping->amount.rss);
            proc_add_field(line, "Pss:", &mapping->amount.pss);
            proc_add_field(line, "Private_Clean:", &mapping->amount.private);
            proc_add_field(line, "Private_Dirty:", &mapping->amount.private);
            proc_add_field(line, "Anonymous:", &mapping->anonymous);
            proc_add_field(line, "SwapPss:", &process->usage.swap);
        }
    }
    return count;
}
