/* Which processes are the workers, what one more would cost, and what would remove that. */
#include <stdarg.h>
#include <string.h>

#include "core/util.h"
#include "mem.h"
#include "tools/common/errors.h"
#include "tools/common/nvml.h"
#include "tools/common/output.h"

/* Less than this is not worth a remedy. */
#define NOTABLE ((int64_t)(32 * TSM_MIB))
#define SIZE(bytes) cli_size((uint64_t)((bytes) > 0 ? (bytes) : 0)).text

enum { FIRST_LAZY_CUDA = 12020 };

static void add_entry(json_t *list, const char *code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

static void add_entry(json_t *list, const char *code, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    json_t *text = json_vsprintf(format, arguments);
    va_end(arguments);
    json_array_append_new(list, json_pack("{ss so}", "code", code, "text", text));
}

/* ---- Finding the workers ------------------------------------------------------------------- */

static bool are_peers(const struct mem_process *a, const struct mem_process *b)
{
    return a->parent == b->parent && !a->never_a_worker && !b->never_a_worker &&
           strcmp(a->name, b->name) == 0;
}

bool mem_is_worker(const struct mem_verdict *verdict, const struct mem_process *process)
{
    return verdict->workers > 0 && are_peers(verdict->typical, process);
}

static int64_t total_cost(const struct mem_process *process)
{
    return mem_usage_cost(&process->usage) + process->usage.gpu;
}

struct peer_group {
    /* How many peers a process has, itself included, and how many of them cost less. */
    size_t size, cheaper;
    int64_t cost;
};

static struct peer_group group_of(const struct mem_sample *sample,
                                  const struct mem_process *process)
{
    struct peer_group group = {0};
    int64_t own = total_cost(process);
    for (const struct mem_process *peer = sample->processes;
         peer < sample->processes + sample->count; peer++) {
        if (!are_peers(process, peer))
            continue;
        int64_t theirs = total_cost(peer);
        group.size++;
        group.cost += theirs;
        group.cheaper += theirs < own || (theirs == own && peer < process);
    }
    return group;
}

/*
 * The workers are the set of two or more siblings that run the same program and, of all such sets,
 * cost the most. The typical process is the median of that set.
 */
static void find_workers(const struct mem_sample *sample, struct mem_verdict *verdict)
{
    struct peer_group best = {0};
    for (size_t i = 0; i < sample->count; i++) {
        struct peer_group group = group_of(sample, &sample->processes[i]);
        if (group.size == 0 || group.cheaper != group.size / 2)
            continue;
        if ((group.size > 1) == (best.size > 1) ? group.cost >= best.cost : group.size > 1) {
            best = group;
            verdict->typical = &sample->processes[i];
        }
    }
    if (best.size > 1) {
        verdict->workers = best.size;
        verdict->parent = mem_sample_find(sample, verdict->typical->parent);
    }
}

/* ---- Findings ------------------------------------------------------------------------------ */

static void explain_cost(struct mem_verdict *verdict)
{
    const struct mem_process *typical = verdict->typical;
    const struct mem_amount *parts = typical->usage.parts, *largest = parts;
    for (size_t part = 0; part < MEM_PARTS; part++)
        largest = parts[part].own > largest->own ? &parts[part] : largest;
    char gpu[64] = "", subject[96];
    if (typical->gpu_known)
        snprintf(gpu, sizeof(gpu), " and %s of GPU memory", SIZE(typical->usage.gpu));
    if (verdict->workers > 0)
        snprintf(subject, sizeof(subject), "There are %zu workers. Each further one costs",
                 verdict->workers);
    else
        snprintf(subject, sizeof(subject), "Each further process like %d would cost", typical->pid);
    add_entry(verdict->findings, "cost", "%s %s of RAM%s. The largest part of that RAM is %s (%s).",
              subject, SIZE(mem_usage_cost(&typical->usage)), gpu,
              mem_part_label((enum mem_part)(largest - parts)), SIZE(largest->own));
}

static void explain_contexts(const struct mem_sample *sample, struct mem_verdict *verdict)
{
    size_t contexts = 0;
    for (size_t i = 0; i < sample->count; i++)
        contexts +=
            mem_is_worker(verdict, &sample->processes[i]) && sample->processes[i].started_cuda;
    if (verdict->has_cuda_growth)
        add_entry(verdict->findings, "first_gpu_call",
                  "From its first GPU call on, process %d grew by %s of RSS, of which each "
                  "further one pays %s again.",
                  verdict->typical->pid, SIZE(mem_usage_sum(&verdict->cuda_growth).rss),
                  SIZE(mem_usage_sum(&verdict->cuda_growth).own));
    if (contexts > 1)
        add_entry(
            verdict->findings, "context_per_worker",
            "%zu of the %zu workers have a CUDA context of their own, which shared tensors do not "
            "remove. Let one process own the GPU and the workers call it (tenshm.torch.share, or "
            "`tenshm serve`).",
            contexts, verdict->workers);
}

static void explain_loading(const struct mem_sample *sample, struct mem_verdict *verdict)
{
    size_t eager = 0, unset = 0;
    for (size_t i = 0; i < sample->count; i++) {
        const struct mem_process *process = &sample->processes[i];
        eager += process->started_cuda && process->loading == MEM_LOADING_EAGER;
        unset += process->started_cuda && process->loading == MEM_LOADING_UNSET;
    }
    struct nvml_driver driver;
    if (eager > 0)
        add_entry(
            verdict->findings, "eager_loading",
            "CUDA_MODULE_LOADING=EAGER loads every kernel of every library, used or not, into RAM "
            "and the GPU. Set it to LAZY.");
    else if (unset > 0 && nvml_driver(&driver) == 0 && driver.cuda_version < FIRST_LAZY_CUDA)
        add_entry(
            verdict->findings, "eager_loading",
            "Before CUDA 12.2, the driver loads every kernel of every library unless told not to. "
            "Set CUDA_MODULE_LOADING=LAZY.");
}

static void explain_libraries(struct mem_verdict *verdict)
{
    const struct mem_amount *parts = verdict->typical->usage.parts;
    int64_t written = parts[MEM_CUDA_LIBRARIES].own + parts[MEM_FRAMEWORK_LIBRARIES].own;
    if (verdict->workers > 0 && !verdict->typical->forked && written >= NOTABLE)
        add_entry(
            verdict->findings, "libraries_per_worker",
            "Each worker loads CUDA or a framework for itself, which writes to %s of their pages, "
            "besides heap. Load them once in a fork server (tenshm.Pool), or not in workers.",
            SIZE(written));
}

/*
 * People first suspect that each worker has a copy of the parent's largest array. Gives true if a
 * worker has a block of about that size, and adds a finding if none has.
 */
static bool check_parents_block(const struct mem_sample *sample, struct mem_verdict *verdict)
{
    const struct mem_process *parent = verdict->parent;
    if (!parent || parent->largest_block < 2 * NOTABLE || verdict->typical->forked)
        return false;
    int64_t block = parent->largest_block, largest = 0;
    for (size_t i = 0; i < sample->count; i++) {
        const struct mem_process *process = &sample->processes[i];
        if (mem_is_worker(verdict, process) && process->largest_block > largest)
            largest = process->largest_block;
    }
    /* Neighbouring mappings merge, so sizes are only roughly the arrays'. */
    if (largest < block * 3 / 4)
        add_entry(
            verdict->findings, "parent_data_not_copied",
            "The parent's largest block of heap (%s) is in no worker: they inherited no memory, "
            "and their largest block is %s.",
            SIZE(block), SIZE(largest));
    return largest >= block * 3 / 4;
}

static void explain_data(const struct mem_sample *sample, struct mem_verdict *verdict)
{
    const struct mem_process *typical = verdict->typical;
    const struct mem_amount *parts = typical->usage.parts;
    if (verdict->workers == 0)
        return;
    if (parts[MEM_FORK_COPIES].own >= NOTABLE / 4)
        add_entry(
            verdict->findings, "fork_copies",
            "Each worker has copied %s of its parent's memory by writing to it; in Python, reading "
            "an object writes its reference count. Keep such data in a tenshm Dataset.",
            SIZE(parts[MEM_FORK_COPIES].own));
    if (check_parents_block(sample, verdict))
        add_entry(
            verdict->findings, "private_data",
            "Workers have blocks of heap as large as the parent's largest (%s). If they are copies "
            "of it, put it in a tenshm Dataset and open that by name.",
            SIZE(verdict->parent->largest_block));
    else if (parts[MEM_HEAP].own >= NOTABLE && !typical->started_cuda)
        add_entry(
            verdict->findings, "private_data",
            "Each worker has %s of heap to itself. Whatever of that is the same data in all of "
            "them can be one tenshm Dataset.",
            SIZE(parts[MEM_HEAP].own));
}

/* ---- What cannot be told ------------------------------------------------------------------- */

static void list_gpu_limits(const struct mem_sample *sample, json_t *list)
{
    size_t known = 0, unknown = 0;
    for (size_t i = 0; i < sample->count; i++) {
        known += sample->processes[i].gpu_known;
        unknown += sample->processes[i].started_cuda && !sample->processes[i].gpu_known;
    }
    if (known + unknown > 0)
        add_entry(list, "cuda_heap",
                  "What CUDA allocates with malloc is heap, like the program's own data%s.",
                  known
                      ? ", and NVML does not split a process's GPU memory into context and tensors"
                      : "");
    int64_t unattributed = sample->total.parts[MEM_UNATTRIBUTED].rss;
    if (known + unknown > 0 && unattributed >= (int64_t)TSM_MIB)
        add_entry(
            list, "pinned",
            "Shared anonymous memory in a process with CUDA is unattributed: the driver's pinned "
            "buffers look no different from the program's own.");
    if (unknown > 0 && sample->gpu_problem[0])
        add_entry(list, "gpu", "GPU memory is not shown. %s.", sample->gpu_problem);
    else if (unknown > 0)
        add_entry(
            list, "gpu",
            "NVML gives no GPU memory for %zu of the processes that started CUDA: they have no "
            "context yet, or NVML knows them by the pids of another PID namespace. It lists %s "
            "under other pids.",
            unknown, SIZE(sample->unmatched_gpu));
}

static void list_limits(const struct mem_sample *sample, struct mem_verdict *verdict)
{
    json_t *list = verdict->not_attributed;
    size_t unreadable = 0;
    for (size_t i = 0; i < sample->count; i++)
        unreadable += sample->processes[i].unreadable;
    if (unreadable > 0)
        add_entry(
            list, "unreadable",
            "The memory of %zu of the processes cannot be read, and is left out. Try as root.",
            unreadable);
    list_gpu_limits(sample, list);
    const struct mem_amount *segments = &verdict->typical->usage.parts[MEM_SHARED_SEGMENTS];
    if (segments->private >= NOTABLE)
        add_entry(
            list, "segments",
            "Process %d alone has touched %s of shared segments. That is not in the cost above, "
            "which is right unless each worker makes such segments for itself.",
            verdict->typical->pid, SIZE(segments->private));
    if (sample->total.swap + sample->total.hugetlb > 0)
        add_entry(list, "outside_rss", "%s in swap and %s of hugetlbfs pages are in no part.",
                  SIZE(sample->total.swap), SIZE(sample->total.hugetlb));
}

int mem_verdict_make(const struct mem_sample *sample, struct mem_verdict *out)
{
    *out = (struct mem_verdict){.findings = json_array(), .not_attributed = json_array()};
    find_workers(sample, out);
    const struct mem_process *typical = out->typical;
    if (!typical)
        return cli_fail(EACCES,
                        "the processes' memory cannot be read; try as their owner, or root");
    out->has_cuda_growth = typical->started_cuda && typical->seen_before_cuda;
    out->cuda_growth = typical->usage;
    mem_usage_add(&out->cuda_growth, &typical->before_cuda, -1);

    explain_cost(out);
    explain_data(sample, out);
    explain_contexts(sample, out);
    explain_loading(sample, out);
    explain_libraries(out);
    list_limits(sample, out);
    return 0;
}

void mem_verdict_free(struct mem_verdict *verdict)
{
    json_decref(verdict->findings);
    json_decref(verdict->not_attributed);
}
