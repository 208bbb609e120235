/* A sample and its verdict, as text and as JSON. */
#include <math.h>
#include <string.h>

#include "core/util.h"
#include "mem.h"
#include "tools/common/output.h"

enum { LINE_WIDTH = 100, LABEL_WIDTH = 20, COLUMNS_AT_ONCE = 3, COMMAND_WIDTH = 52 };

static const struct {
    const char *key, *label;
} part_names[MEM_PARTS] = {
    [MEM_CUDA_LIBRARIES] = {"cuda_libraries", "CUDA libraries"},
    [MEM_FRAMEWORK_LIBRARIES] = {"framework_libraries", "framework libraries"},
    [MEM_DRIVER] = {"driver", "driver mappings"},
    [MEM_HEAP] = {"heap", "heap"},
    [MEM_FORK_COPIES] = {"fork_copies", "copies after fork"},
    [MEM_SHARED_SEGMENTS] = {"shared_segments", "shared segments"},
    [MEM_OTHER_FILES] = {"other_files", "other files"},
    [MEM_UNATTRIBUTED] = {"unattributed", "unattributed"},
};

const char *mem_part_label(enum mem_part part)
{
    return part_names[part].label;
}

static bool gpu_is_known(const struct mem_process *process)
{
    return process->gpu_known || !(process->started_cuda || process->unreadable);
}

/* The total leaves out what is unknown, so it is unknown only if nothing else is in it. */
static bool total_gpu_is_known(const struct mem_sample *sample)
{
    bool all = true;
    for (size_t i = 0; i < sample->count; i++)
        all &= gpu_is_known(&sample->processes[i]);
    return all || sample->total.gpu > 0;
}

/* ---- Text ---------------------------------------------------------------------------------- */

static void print_mib(int64_t bytes, bool known)
{
    double mib = (double)bytes / TSM_MIB;
    if (!known || fabs(mib) < 0.05)
        printf(" %7s", known ? "0" : "?");
    else
        printf(" %7.*f", fabs(mib) < 9.95, mib);
}

static void print_amount(struct mem_amount amount, bool known)
{
    print_mib(amount.rss, known);
    print_mib(amount.pss, known);
    print_mib(amount.private, known);
}

static void print_processes(const struct mem_sample *sample, const struct mem_verdict *verdict)
{
    printf("%-14s %7s %7s %7s %7s  %s\n", "MiB", "RSS", "PSS", "private", "GPU", "command");
    for (size_t i = 0; i < sample->count; i++) {
        const struct mem_process *process = &sample->processes[i];
        const char *role = process == verdict->parent ? "parent" : "";
        printf("%-6s %7d", mem_is_worker(verdict, process) ? "worker" : role, process->pid);
        print_amount(mem_usage_sum(&process->usage), !process->unreadable);
        print_mib(process->usage.gpu, gpu_is_known(process));
        fputs("  ", stdout);
        cli_put_bytes(stdout, process->command, strnlen(process->command, COMMAND_WIDTH));
        putchar('\n');
    }
    printf("%-14s", "total");
    print_amount(mem_usage_sum(&sample->total), true);
    print_mib(sample->total.gpu, total_gpu_is_known(sample));
    putchar('\n');
}

struct column {
    char title[32];
    const struct mem_usage *usage;
};

static void print_parts(const struct column *columns, size_t count)
{
    printf("\n%*s", LABEL_WIDTH, "");
    for (size_t i = 0; i < count; i++)
        printf("  %24s", columns[i].title);
    printf("\n%-*s", LABEL_WIDTH, "MiB");
    for (size_t i = 0; i < count; i++)
        printf("   %7s %7s %7s", "RSS", "PSS", "private");
    for (size_t part = 0; part <= MEM_PARTS; part++) {
        printf("\n%-*s", LABEL_WIDTH, part < MEM_PARTS ? part_names[part].label : "sum");
        for (size_t i = 0; i < count; i++) {
            const struct mem_usage *usage = columns[i].usage;
            fputs("  ", stdout);
            print_amount(part < MEM_PARTS ? usage->parts[part] : mem_usage_sum(usage), true);
        }
    }
    printf("\n%-*s", LABEL_WIDTH, "page tables, besides");
    for (size_t i = 0; i < count; i++) {
        printf("%18s", "");
        print_mib(columns[i].usage->page_tables, true);
    }
    putchar('\n');
}

static struct column column_of(const char *role, const struct mem_process *process)
{
    struct column column = {.usage = &process->usage};
    snprintf(column.title, sizeof(column.title), "%s %d", role, process->pid);
    return column;
}

static void print_breakdown(const struct mem_sample *sample, const struct mem_verdict *verdict)
{
    struct column columns[COLUMNS_AT_ONCE];
    size_t count = 0;
    if (sample->count > 1)
        columns[count++] = (struct column){"all processes", &sample->total};
    if (verdict->has_cuda_growth && verdict->workers == 0)
        columns[count++] = (struct column){"before CUDA", &verdict->typical->before_cuda};
    else if (verdict->parent && !verdict->has_cuda_growth)
        columns[count++] = column_of("parent", verdict->parent);
    if (count + verdict->has_cuda_growth < COLUMNS_AT_ONCE)
        columns[count++] = column_of(verdict->workers ? "worker" : "process", verdict->typical);
    if (verdict->has_cuda_growth)
        columns[count++] = (struct column){"since its first GPU call", &verdict->cuda_growth};
    print_parts(columns, count);
}

static void print_each(const struct mem_sample *sample)
{
    struct column columns[COLUMNS_AT_ONCE];
    for (size_t first = 0; first < sample->count; first += COLUMNS_AT_ONCE) {
        size_t count = tsm_min(COLUMNS_AT_ONCE, sample->count - first);
        for (size_t i = 0; i < count; i++)
            columns[i] = column_of("process", &sample->processes[first + i]);
        print_parts(columns, count);
    }
}

static void print_wrapped(const char *text)
{
    for (const char *lead = "- "; *text; lead = "  ") {
        size_t length = strlen(text);
        const char *space = length > LINE_WIDTH - 2 ? memrchr(text, ' ', LINE_WIDTH - 1) : NULL;
        length = space ? (size_t)(space - text) : length;
        printf("%s%.*s\n", lead, (int)length, text);
        text += length + (space != NULL);
    }
}

static void print_list(const char *title, const json_t *list)
{
    if (json_array_size(list) > 0)
        printf("\n%s\n", title);
    for (size_t i = 0; i < json_array_size(list); i++)
        print_wrapped(json_string_value(json_object_get(json_array_get(list, i), "text")));
}

void mem_print(const struct mem_sample *sample, const struct mem_verdict *verdict, bool each)
{
    print_processes(sample, verdict);
    print_breakdown(sample, verdict);
    if (each)
        print_each(sample);
    print_list("Verdict", verdict->findings);
    print_list("Not attributed", verdict->not_attributed);
}

/* ---- JSON ---------------------------------------------------------------------------------- */

static json_t *amount_json(struct mem_amount amount)
{
    return json_pack("{sI sI sI}", "rss_bytes", (json_int_t)amount.rss, "pss_bytes",
                     (json_int_t)amount.pss, "private_bytes", (json_int_t)amount.private);
}

static json_t *gpu_json(int64_t bytes, bool known)
{
    return known ? json_integer(bytes) : json_null();
}

static json_t *usage_json(const struct mem_usage *usage, bool gpu_known)
{
    json_t *parts = json_object(), *object = amount_json(mem_usage_sum(usage));
    for (size_t part = 0; part < MEM_PARTS; part++)
        json_object_set_new(parts, part_names[part].key, amount_json(usage->parts[part]));
    json_object_update_new(object, json_pack("{sI sI so so}", "page_table_bytes",
                                             (json_int_t)usage->page_tables, "swap_bytes",
                                             (json_int_t)usage->swap, "gpu_bytes",
                                             gpu_json(usage->gpu, gpu_known), "parts", parts));
    return object;
}

static json_t *process_json(const struct mem_process *process, const struct mem_verdict *verdict)
{
    json_t *object =
        json_pack("{si si so sb sb sb sb}", "pid", process->pid, "ppid", process->parent, "command",
                  cli_json_bytes(process->command, strlen(process->command)), "worker",
                  mem_is_worker(verdict, process), "forked", process->forked, "cuda",
                  process->started_cuda, "readable", !process->unreadable);
    if (!process->unreadable)
        json_object_update_new(object, usage_json(&process->usage, gpu_is_known(process)));
    return object;
}

json_t *mem_json(const struct mem_sample *sample, const struct mem_verdict *verdict)
{
    const struct mem_process *typical = verdict->typical;
    json_t *processes = json_array();
    for (size_t i = 0; i < sample->count; i++)
        json_array_append_new(processes, process_json(&sample->processes[i], verdict));
    return json_pack(
        "{so so sI s{si sI so} so? sO sO}", "processes", processes, "total",
        usage_json(&sample->total, total_gpu_is_known(sample)), "workers",
        (json_int_t)verdict->workers, "further_worker", "like_pid", typical->pid, "host_bytes",
        (json_int_t)mem_usage_cost(&typical->usage), "gpu_bytes",
        gpu_json(typical->usage.gpu, gpu_is_known(typical)), "since_first_gpu_call",
        verdict->has_cuda_growth ? usage_json(&verdict->cuda_growth, typical->gpu_known) : NULL,
        "verdict", verdict->findings, "not_attributed", verdict->not_attributed);
}
