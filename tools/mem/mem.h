/* `tenshm mem`: a sample of a process tree's memory, what follows from it, and its report. */
#pragma once

#include "tools/common/cli.h"
#include "tools/common/proc.h"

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

/* Bytes. Signed, as a difference of two is one too. */
struct mem_amount {
    int64_t rss, pss, private;
    int64_t own; /* What a twin would need again: private, less cached files and shared segments. */
};

struct mem_usage {
    struct mem_amount parts[MEM_PARTS];
    int64_t page_tables, swap, hugetlb; /* None of these is in RSS. */
    int64_t gpu;
};

struct mem_process {
    pid_t pid, parent;
    uint64_t born;  /* In clock ticks since boot. */
    uint64_t stack; /* Its start, which fork keeps and exec moves. */
    char name[64], command[256];
    bool forked; /* It still runs in a copy of its parent. */
    bool unreadable;
    bool bystander;       /* It cannot be a worker. */
    bool maps_gpu_itself; /* It has a driver's mapping of a kind that fork does not pass on. */
    bool started_cuda, gpu_known;
    enum { MEM_LOADING_UNSET, MEM_LOADING_LAZY, MEM_LOADING_EAGER } loading;

    struct mem_usage usage;
    int64_t counted_rss;   /* The kernel's quick count, from just before. */
    int64_t largest_block; /* RSS of an anonymous mapping, where large arrays are put. */

    bool seen_before_cuda;
    struct mem_usage before_cuda; /* From the last sample in which it had not started CUDA. */
};

struct mem_sample {
    struct mem_process *processes; /* Each parent before its children. */
    size_t count;
    struct mem_usage total;
    /* Reading is not atomic. This much RSS was gone at its end, and may have been counted twice. */
    int64_t doubt;
    int64_t unmatched_gpu; /* What NVML lists under other pids. */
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

/* Start a process from its /proc/PID/stat. False for the dead and the kernel's threads. */
bool mem_read_stat(const char *text, pid_t pid, struct mem_process *out);

/* Bytes of a range that a forked child holds alone, where its parent has a page too. */
int64_t mem_count_copies(const struct mem_process *child, uint64_t start, uint64_t end,
                         int64_t private);

/* The anonymous memory that the loader puts after a library of the process, or 0 if unknown. */
uint64_t mem_bss_size(pid_t pid, const char *library);

void mem_amount_add(struct mem_amount *sum, const struct mem_amount *amount, int times);
void mem_usage_add(struct mem_usage *sum, const struct mem_usage *usage, int times);
struct mem_amount mem_usage_sum(const struct mem_usage *usage);

/* The host memory that one more process like this one would take. */
int64_t mem_usage_cost(const struct mem_usage *usage);

/* ---- Judging ------------------------------------------------------------------------------- */

struct mem_verdict {
    size_t workers;
    const struct mem_process *typical; /* The median worker, or with none the largest process. */
    const struct mem_process *parent;  /* The workers', or NULL. */
    bool has_jump;
    struct mem_usage jump;  /* What `typical` has gained since it started CUDA. */
    json_t *findings;       /* Of {"code", "text"}. */
    json_t *not_attributed; /* Likewise. */
};

int mem_judge(const struct mem_sample *sample, struct mem_verdict *out);
void mem_verdict_free(struct mem_verdict *verdict);
bool mem_is_worker(const struct mem_verdict *verdict, const struct mem_process *process);

/* ---- Reporting ----------------------------------------------------------------------------- */

const char *mem_part_label(enum mem_part part);
void mem_print(const struct mem_sample *sample, const struct mem_verdict *verdict, bool each);
json_t *mem_json(const struct mem_sample *sample, const struct mem_verdict *verdict);
