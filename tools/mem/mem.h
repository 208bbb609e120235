/*
 * `tenshm mem`: where the memory of a process tree went.
 *
 * sample.c finds the processes and measures them. maps.c sorts each one's mappings into parts, with
 * help from pages.c. verdict.c decides which processes are workers and writes the advice, and
 * report.c prints it all.
 */
#pragma once

#include <jansson.h>

#include "tools/common/proc.h"

/* The kinds of memory that a process is split into. docs/command.md defines each. */
enum mem_part {
    MEM_CUDA_LIBRARIES,
    MEM_FRAMEWORK_LIBRARIES,
    MEM_DRIVER,
    MEM_HEAP,
    MEM_FORK_COPIES,
    MEM_SHARED_SEGMENTS,
    MEM_OTHER_FILES,
    MEM_UNATTRIBUTED,
    MEM_PARTS,
};

/* Sizes in bytes. They are signed, because the difference of two amounts is an amount too. */
struct mem_amount {
    int64_t rss, pss, private;
    /*
     * What an identical process would need again: the private bytes, less cached files and shared
     * segments.
     */
    int64_t own;
};

struct mem_usage {
    struct mem_amount parts[MEM_PARTS];
    int64_t page_tables, swap, hugetlb; /* None of these is in RSS. */
    int64_t gpu;
};

struct mem_process {
    pid_t pid, parent;
    uint64_t start_time; /* In clock ticks since boot. */
    uint64_t stack;      /* The address of the stack, which fork keeps and exec moves. */
    char name[64], command[256];
    bool forked; /* It was forked from its parent, and has not called exec. */
    bool unreadable;
    bool never_a_worker;  /* It is unreadable, or is multiprocessing's resource tracker. */
    bool maps_gpu_itself; /* It has a driver's mapping of a kind that fork does not pass on. */
    bool started_cuda, gpu_known;
    enum { MEM_LOADING_UNSET, MEM_LOADING_LAZY, MEM_LOADING_EAGER } loading;

    struct mem_usage usage;
    int64_t rss_at_start; /* VmRSS, as read just before the mappings were. */
    /* The RSS of its largest anonymous mapping, which is where a large array would be. */
    int64_t largest_block;

    bool seen_before_cuda;
    struct mem_usage before_cuda; /* From the last sample in which it had not started CUDA. */
};

struct mem_sample {
    struct mem_process *processes; /* Each parent before its children. */
    size_t count;
    struct mem_usage total;
    /*
     * A sample is not atomic. This much RSS had gone by the time that the sample ended, so it may
     * have been counted twice.
     */
    int64_t vanished_rss;
    int64_t unmatched_gpu; /* GPU memory that NVML lists under other pids. */
    char gpu_problem[128]; /* Why NVML gave nothing, or "". */
};

/* ---- Measuring ----------------------------------------------------------------------------- */

#define MEM_ALL_OF_MINE 0

/* Measure `root` and its descendants, but never this process. */
int mem_sample_take(pid_t root, struct mem_sample *out);
void mem_sample_free(struct mem_sample *sample);
struct mem_process *mem_sample_find(const struct mem_sample *sample, pid_t pid);

/* Sort the mappings that `smaps` lists into the process's parts. Gives how many there were. */
size_t mem_read_mappings(FILE *smaps, struct mem_process *process);

/*
 * Initialise `out` from the text of /proc/PID/stat. Gives false for a dead process or a kernel
 * thread.
 */
bool mem_read_stat(const char *text, pid_t pid, struct mem_process *out);

/*
 * How many bytes in a range a forked child has copied: pages that it holds alone, at addresses
 * where its parent has a page too. `private` is the most that there can be.
 */
int64_t mem_count_copies(const struct mem_process *child, uint64_t start, uint64_t end,
                         int64_t private);

/* The anonymous memory that the loader puts after a library of the process, or 0 if unknown. */
uint64_t mem_bss_size(pid_t pid, const char *library);

/* These add `times` times the amount or the usage, so -1 subtracts it. */
void mem_amount_add(struct mem_amount *sum, const struct mem_amount *amount, int times);
void mem_usage_add(struct mem_usage *sum, const struct mem_usage *usage, int times);
struct mem_amount mem_usage_sum(const struct mem_usage *usage);

/* The host memory that one more process like this one would take. */
int64_t mem_usage_cost(const struct mem_usage *usage);

/* ---- The verdict --------------------------------------------------------------------------- */

struct mem_verdict {
    size_t workers;
    const struct mem_process *typical; /* The median worker, or with none the largest process. */
    const struct mem_process *parent;  /* The workers' parent, or NULL. */
    bool has_cuda_growth;
    struct mem_usage cuda_growth; /* What `typical` has gained since it started CUDA. */
    json_t *findings;             /* An array of {"code", "text"} objects. */
    json_t *not_attributed;       /* The same, for what could not be measured or explained. */
};

int mem_verdict_make(const struct mem_sample *sample, struct mem_verdict *out);
void mem_verdict_free(struct mem_verdict *verdict);
bool mem_is_worker(const struct mem_verdict *verdict, const struct mem_process *process);

/* ---- Reporting ----------------------------------------------------------------------------- */

const char *mem_part_label(enum mem_part part);
void mem_print(const struct mem_sample *sample, const struct mem_verdict *verdict, bool each);
json_t *mem_json(const struct mem_sample *sample, const struct mem_verdict *verdict);
