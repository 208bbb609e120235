/* Finding a process tree in /proc, and measuring each of its processes. */
#include <dirent.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>

#include "core/util.h"
#include "mem.h"
#include "tools/common/errors.h"
#include "tools/common/nvml.h"

/* Fields of /proc/PID/stat, counted from 1, and two of its flags. */
enum { STAT_STATE = 3, STAT_PARENT = 4, STAT_FLAGS = 9, STAT_THREADS = 20, STAT_START_TIME = 22 };
enum { STAT_STACK = 28, FORKED_WITHOUT_EXEC = 0x40, KERNEL_THREAD = 0x200000 };

TSM_DEFINE_CLEANUP(DIR, closedir)

void mem_amount_add(struct mem_amount *sum, const struct mem_amount *amount, int times)
{
    sum->rss += times * amount->rss;
    sum->pss += times * amount->pss;
    sum->private += times * amount->private;
    sum->own += times * amount->own;
}

void mem_usage_add(struct mem_usage *sum, const struct mem_usage *usage, int times)
{
    for (size_t part = 0; part < MEM_PARTS; part++)
        mem_amount_add(&sum->parts[part], &usage->parts[part], times);
    sum->page_tables += times * usage->page_tables;
    sum->swap += times * usage->swap;
    sum->hugetlb += times * usage->hugetlb;
    sum->gpu += times * usage->gpu;
}

struct mem_amount mem_usage_sum(const struct mem_usage *usage)
{
    struct mem_amount sum = {0};
    for (size_t part = 0; part < MEM_PARTS; part++)
        mem_amount_add(&sum, &usage->parts[part], 1);
    return sum;
}

int64_t mem_usage_cost(const struct mem_usage *usage)
{
    return mem_usage_sum(usage).own + usage->page_tables;
}

/* ---- One process --------------------------------------------------------------------------- */

/* Read the start of /proc/PID/FILE as a string, and give its length. */
static size_t read_start(pid_t pid, const char *file, char *text, size_t size)
{
    TSM_CLEANUP(fclose_pointer) FILE *stream = proc_open(pid, file);
    size_t length = stream ? fread(text, 1, size - 1, stream) : 0;
    text[length] = '\0';
    return length;
}

bool mem_read_stat(const char *text, pid_t pid, struct mem_process *out)
{
    char *name = strchr(text, '('), *rest = strrchr(text, ')');
    if (!name || !rest || strlen(rest) < strlen(") S "))
        return false;
    uint64_t fields[STAT_STACK + 1];
    char *at = rest + strlen(") S");
    for (int field = STAT_STATE + 1; field <= STAT_STACK; field++)
        fields[field] = strtoull(at, &at, 10);
    *out = (struct mem_process){
        .pid = pid,
        .parent = (pid_t)fields[STAT_PARENT],
        .start_time = fields[STAT_START_TIME],
        .stack = fields[STAT_STACK],
        .forked = fields[STAT_FLAGS] & FORKED_WITHOUT_EXEC,
    };
    snprintf(out->name, sizeof(out->name), "%.*s", (int)(rest - name - 1), name + 1);
    bool dead = rest[2] == 'Z' && fields[STAT_THREADS] <= 1;
    return !dead && !(fields[STAT_FLAGS] & KERNEL_THREAD);
}

static bool read_stat(pid_t pid, struct mem_process *out)
{
    char text[1024];
    read_start(pid, "stat", text, sizeof(text));
    return mem_read_stat(text, pid, out);
}

static void read_command(struct mem_process *process)
{
    size_t length = read_start(process->pid, "cmdline", process->command, sizeof(process->command));
    while (length > 0 && !process->command[length - 1])
        length--;
    for (size_t i = 0; i < length; i++)
        if (!process->command[i])
            process->command[i] = ' ';
    if (length == 0)
        snprintf(process->command, sizeof(process->command), "%s", process->name);
}

/* Whether the process has started CUDA, which opens one of these devices. */
static bool holds_gpu_device(pid_t pid)
{
    static const char *const devices[] = {"/dev/nvidia-uvm", "/dev/nvmap", "/dev/dxg"};
    char path[64];
    snprintf(path, sizeof(path), "/proc/%d/fd", pid);
    TSM_CLEANUP(closedir_pointer) DIR *folder = opendir(path);
    for (const struct dirent *entry; folder && (entry = readdir(folder));) {
        char target[32] = "";
        if (readlinkat(dirfd(folder), entry->d_name, target, sizeof(target) - 1) < 0)
            continue;
        for (size_t i = 0; i < TSM_COUNT(devices); i++)
            if (strcmp(target, devices[i]) == 0)
                return true;
    }
    return false;
}

static void read_loading(struct mem_process *process)
{
    TSM_CLEANUP(fclose_pointer) FILE *stream = proc_open(process->pid, "environ");
    TSM_AUTO_FREE char *entry = NULL;
    for (size_t capacity = 0; stream && getdelim(&entry, &capacity, '\0', stream) > 0;) {
        if (strcasecmp(entry, "CUDA_MODULE_LOADING=EAGER") == 0)
            process->loading = MEM_LOADING_EAGER;
        if (strcasecmp(entry, "CUDA_MODULE_LOADING=LAZY") == 0)
            process->loading = MEM_LOADING_LAZY;
    }
}

static void measure(struct mem_process *process)
{
    pid_t pid = process->pid;
    struct mem_usage *usage = &process->usage;
    read_command(process);
    process->rss_at_start = proc_read_field(pid, "status", "VmRSS:");
    usage->page_tables = proc_read_field(pid, "status", "VmPTE:");
    usage->hugetlb = proc_read_field(pid, "status", "HugetlbPages:");
    process->started_cuda = holds_gpu_device(pid);

    int64_t exact_pss = proc_read_field(pid, "smaps_rollup", "Pss:");
    TSM_CLEANUP(fclose_pointer) FILE *smaps = proc_open(pid, "smaps");
    int64_t mappings = smaps ? (int64_t)mem_read_mappings(smaps, process) : 0;
    process->unreadable = mappings == 0;
    /* The kernel rounds each mapping's PSS down to a KiB, and the rollup's only once. */
    int64_t rounded_off = exact_pss - mem_usage_sum(usage).pss;
    if (rounded_off > 0 && rounded_off <= mappings * 1024)
        usage->parts[MEM_UNATTRIBUTED].pss += rounded_off;

    /* A child forked after CUDA started has the descriptors of a context, and no context. */
    if (process->forked && !process->maps_gpu_itself && usage->parts[MEM_DRIVER].private == 0)
        process->started_cuda = false;
    process->never_a_worker =
        process->unreadable || strstr(process->command, "multiprocessing.resource_tracker");
    read_loading(process);
}

/* ---- The tree ------------------------------------------------------------------------------ */

static int append(struct mem_sample *sample, const struct mem_process *process)
{
    size_t count = sample->count;
    if ((count & (count - 1)) == 0) {
        void *grown = reallocarray(sample->processes, 2 * count + 1, sizeof(*process));
        if (!grown)
            return cli_fail_memory();
        sample->processes = grown;
    }
    sample->processes[sample->count++] = *process;
    return 0;
}

static int list_processes(struct mem_sample *all, bool only_mine)
{
    TSM_CLEANUP(closedir_pointer) DIR *folder = opendir("/proc");
    if (!folder)
        return cli_fail(EIO, "cannot read /proc: %s", strerror(errno));
    for (const struct dirent *entry; (entry = readdir(folder));) {
        struct mem_process process;
        struct stat status;
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (only_mine &&
            (fstatat(dirfd(folder), entry->d_name, &status, 0) < 0 || status.st_uid != geteuid()))
            continue;
        if (pid > 0 && read_stat(pid, &process))
            CLI_TRY(append(all, &process));
    }
    return 0;
}

struct mem_process *mem_sample_find(const struct mem_sample *sample, pid_t pid)
{
    for (size_t i = 0; i < sample->count; i++)
        if (sample->processes[i].pid == pid)
            return &sample->processes[i];
    return NULL;
}

/* Move a process from `all` to `tree`. `parent` is its parent there, or NULL. */
static int move_to_tree(struct mem_sample *tree, struct mem_process *process,
                        const struct mem_process *parent)
{
    process->forked = process->forked && parent && parent->stack == process->stack;
    CLI_TRY(append(tree, process));
    process->parent = -1;
    return 0;
}

static int select_tree(struct mem_sample *all, pid_t root, struct mem_sample *tree)
{
    for (size_t i = 0; i < all->count; i++) {
        struct mem_process *process = &all->processes[i];
        if (root == MEM_ALL_OF_MINE ? !mem_sample_find(all, process->parent) : process->pid == root)
            CLI_TRY(move_to_tree(tree, process, NULL));
    }
    for (size_t next = 0; next < tree->count; next++)
        for (size_t i = 0; i < all->count; i++)
            if (all->processes[i].parent == tree->processes[next].pid)
                CLI_TRY(move_to_tree(tree, &all->processes[i], &tree->processes[next]));
    return 0;
}

static void add_gpu_use(void *context, const struct nvml_use *use)
{
    struct mem_sample *sample = context;
    if (use->bytes == NVML_UNKNOWN_BYTES)
        return;
    /*
     * In a container NVML may give the host's pids, which can belong to other processes here. So
     * trust a match only if that process has started CUDA.
     */
    struct mem_process *process = mem_sample_find(sample, (pid_t)use->pid);
    if (process && process->started_cuda) {
        process->usage.gpu += (int64_t)use->bytes;
        process->gpu_known = true;
    } else {
        sample->unmatched_gpu += (int64_t)use->bytes;
    }
}

static void measure_all(struct mem_sample *sample)
{
    size_t kept = 0;
    bool cuda = false;
    for (size_t i = 0; i < sample->count; i++) {
        struct mem_process *process = &sample->processes[i], again;
        if (process->pid == getpid())
            continue;
        measure(process);
        cuda |= process->started_cuda;
        if (!process->unreadable || (read_stat(process->pid, &again) && process->rss_at_start > 0))
            sample->processes[kept++] = *process;
    }
    sample->count = kept;
    if (cuda && nvml_each_use(add_gpu_use, sample) < 0)
        snprintf(sample->gpu_problem, sizeof(sample->gpu_problem), "%s", tenshm_error());

    for (size_t i = 0; i < sample->count; i++) {
        const struct mem_process *process = &sample->processes[i];
        mem_usage_add(&sample->total, &process->usage, 1);
        int64_t highest =
            (int64_t)tsm_max(process->rss_at_start, mem_usage_sum(&process->usage).rss);
        int64_t lost = highest - proc_read_field(process->pid, "status", "VmRSS:");
        sample->vanished_rss += lost > 0 ? lost : 0;
    }
}

int mem_sample_take(pid_t root, struct mem_sample *out)
{
    TSM_CLEANUP(mem_sample_free) struct mem_sample all = {0};
    CLI_TRY(list_processes(&all, root == MEM_ALL_OF_MINE));
    CLI_TRY(select_tree(&all, root, out));
    measure_all(out);
    return 0;
}

void mem_sample_free(struct mem_sample *sample)
{
    free(sample->processes);
    *sample = (struct mem_sample){0};
}
