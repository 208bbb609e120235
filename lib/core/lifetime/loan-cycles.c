#include "core/lifetime/loan-cycles.h"

#include <string.h>
#include <sys/stat.h>

#include "core/error.h"
#include "core/lifetime/lifetime-link.h"
#include "core/os/file-lock.h"
#include "core/util.h"

/* A loan, as an edge between two inodes. */
struct loan_edge {
    uint64_t carrier, lent;
    enum { UNREACHED, REACHED, FOLLOWED } mark;
    char *path;
};

struct loan_graph {
    struct loan_edge *edges;
    size_t count;
};

static void graph_release(struct loan_graph *graph)
{
    for (size_t i = 0; i < graph->count; i++)
        free(graph->edges[i].path);
    free(graph->edges);
}

static int add_if_loan(void *context, const struct tsm_name *name)
{
    struct loan_graph *graph = context;
    struct tsm_name link;
    struct tsm_file carrier = {0};
    struct stat lent;
    uint64_t number;
    if (!tsm_name_is_loan(name, &number) || lstat(name->path, &lent) < 0)
        return 0;
    if ((graph->count & (graph->count - 1)) == 0) { /* It grows at 0 and at each power of two. */
        void *edges = reallocarray(graph->edges, 2 * graph->count + 1, sizeof(*graph->edges));
        if (!edges)
            return tsm_fail_memory();
        graph->edges = edges;
    }
    tsm_name_of_lifetime_link(name, number, &link);
    TSM_AUTO_CLOSE int fd = tsm_file_open(link.path, false, &carrier);
    /* If the carrier cannot be opened for lack of a resource, it has to count as alive. */
    bool is_root = fd < 0
                       ? !tsm_proves_gone(fd)
                       : tsm_is_held(fd) || (carrier.keep_bit && tsm_other_links(name, &carrier));
    char *path = strdup(name->path);
    if (!path)
        return tsm_fail_memory();
    graph->edges[graph->count++] =
        (struct loan_edge){carrier.inode, lent.st_ino, is_root ? REACHED : UNREACHED, path};
    return 0;
}

static int compare_edges(const void *a, const void *b)
{
    const struct loan_edge *first = a, *second = b;
    if (first->carrier != second->carrier)
        return first->carrier < second->carrier ? -1 : 1;
    return strcmp(first->path, second->path);
}

/* Mark the loans that `carrier` carries. The edges are sorted. */
static void reach(struct loan_graph *graph, uint64_t carrier)
{
    size_t low = 0, high = graph->count;
    while (low < high) {
        size_t middle = low + (high - low) / 2;
        if (graph->edges[middle].carrier < carrier)
            low = middle + 1;
        else
            high = middle;
    }
    for (; low < graph->count && graph->edges[low].carrier == carrier; low++)
        if (graph->edges[low].mark == UNREACHED)
            graph->edges[low].mark = REACHED;
}

/* List and mark a namespace's loans, and give how many are unreached, or an error. */
static int find_unreached(const char *ns, struct loan_graph *graph)
{
    TSM_TRY(tsm_name_each(ns, add_if_loan, graph));
    if (graph->count)
        qsort(graph->edges, graph->count, sizeof(*graph->edges), compare_edges);
    for (bool followed = true; followed;) {
        followed = false;
        for (size_t i = 0; i < graph->count; i++) {
            if (graph->edges[i].mark == REACHED) {
                graph->edges[i].mark = FOLLOWED;
                reach(graph, graph->edges[i].lent);
                followed = true;
            }
        }
    }
    int unreached = 0;
    for (size_t i = 0; i < graph->count; i++)
        unreached += graph->edges[i].mark == UNREACHED;
    return unreached;
}

static bool are_equal(const struct loan_graph *a, const struct loan_graph *b)
{
    bool equal = a->count == b->count;
    for (size_t i = 0; equal && i < a->count; i++)
        equal =
            compare_edges(&a->edges[i], &b->edges[i]) == 0 && a->edges[i].mark == b->edges[i].mark;
    return equal;
}

int tsm_end_loan_cycles(const char *ns, struct tsm_reaping *tally)
{
    TSM_CLEANUP(graph_release) struct loan_graph first = {0};
    TSM_CLEANUP(graph_release) struct loan_graph second = {0};
    int unreached = find_unreached(ns, &first);
    if (unreached <= 0)
        return unreached;
    /*
     * One look can miss an object that passes between a holder and a loan meanwhile. So act only on
     * two that agree, and otherwise leave it to a later round.
     */
    TSM_TRY(find_unreached(ns, &second));
    if (!are_equal(&first, &second))
        return 0;
    for (size_t i = 0; i < second.count; i++)
        if (second.edges[i].mark == UNREACHED && unlink(second.edges[i].path) == 0)
            tally->loans_ended = true;
    return 0;
}
