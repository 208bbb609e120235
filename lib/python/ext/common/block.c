#include "python/ext/common/block.h"

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>

#include "python/ext/common/handle.h"

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23 /* Linux 5.14; before that the call fails, at no cost. */
#endif

#define REGION_BYTES (256 * TSM_MIB)
#define MAX_SPARE_BYTES (64 * TSM_MIB) /* As much as malloc() may keep. */
#define STRIDE (8 * TSM_MIB)

struct span {
    char *start;
    size_t size;
};

struct block {
    PyObject ob_base;
    struct span span;
};

static PyTypeObject *block_type;
static struct span uncut;
static struct span spares[MAX_SPARE_BYTES / LARGE_BLOCK]; /* The oldest is first. */
static size_t spare_count, spare_bytes;

static void unmap(struct span span)
{
    if (span.size)
        munmap(span.start, span.size);
}

static struct span remove_spare(size_t index)
{
    struct span span = spares[index];
    memmove(&spares[index], &spares[index + 1], (--spare_count - index) * sizeof(*spares));
    spare_bytes -= span.size;
    return span;
}

static bool map_region(size_t size)
{
    size += TSM_HUGE_PAGE;
    char *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED)
        return false;
    madvise(start, size, MADV_HUGEPAGE);
    size_t misalignment = -(uintptr_t)start % TSM_HUGE_PAGE;
    unmap((struct span){start, misalignment});
    unmap(uncut);
    uncut = (struct span){start + misalignment, size - misalignment};
    return true;
}

static void *populate(void *argument)
{
    TSM_AUTO_FREE struct span *span = argument;
    /* It changes no contents, so it is harmless whatever has become of the span. */
    madvise(span->start, span->size, MADV_POPULATE_WRITE);
    return NULL;
}

/* Clearing pages is slower than filling them, so a process that grows has another core do it. */
static void populate_ahead(size_t cut)
{
    static size_t growth;
    if ((growth += cut) < STRIDE || uncut.size <= STRIDE)
        return;
    growth = 0;
    TSM_AUTO_FREE struct span *span = malloc(sizeof(*span));
    if (!span)
        return;
    *span =
        (struct span){uncut.start + STRIDE, tsm_min(STRIDE + TSM_HUGE_PAGE, uncut.size - STRIDE)};
    sigset_t all, old;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &old);
    pthread_t thread;
    if (pthread_create(&thread, NULL, populate, span) == 0) {
        span = NULL;
        pthread_detach(thread);
    }
    pthread_sigmask(SIG_SETMASK, &old, NULL);
}

static bool span_take(size_t size, struct span *out)
{
    for (size_t i = spare_count; i-- > 0;) {
        if (spares[i].size >= size && spares[i].size - size <= size / 4) {
            *out = remove_spare(i);
            return true;
        }
    }
    if (size > uncut.size && !map_region(tsm_max(size, REGION_BYTES)))
        return false;
    *out = (struct span){uncut.start, size};
    uncut = (struct span){uncut.start + size, uncut.size - size};
    populate_ahead(size);
    return true;
}

static void span_give_back(struct span span)
{
    if (span.size < LARGE_BLOCK || span.size > MAX_SPARE_BYTES) {
        unmap(span);
        return;
    }
    while (spare_bytes + span.size > MAX_SPARE_BYTES)
        unmap(remove_spare(0));
    spares[spare_count++] = span;
    spare_bytes += span.size;
}

PyObject *block_new(size_t size, void **data)
{
    OWNED PyObject *self = PyType_GenericAlloc(block_type, 0);
    if (!self)
        return NULL;
    struct span *span = &((struct block *)self)->span;
    if (size > PY_SSIZE_T_MAX || !span_take(tsm_round_up(size, tsm_page_size()), span))
        return PyErr_NoMemory();
    *data = span->start;
    return TSM_TAKE(self);
}

static void block_dealloc(PyObject *self)
{
    span_give_back(((struct block *)self)->span);
    free_instance(self);
}

static int block_get_buffer(PyObject *self, Py_buffer *buffer, int flags)
{
    struct span span = ((struct block *)self)->span;
    return PyBuffer_FillInfo(buffer, self, span.start, (Py_ssize_t)span.size, false, flags);
}

bool block_init(PyObject *module)
{
    PyType_Slot slots[] = {
        {Py_tp_dealloc, block_dealloc}, {Py_bf_getbuffer, block_get_buffer}, {0}};
    PyType_Spec spec = {"tenshm._core.Block", sizeof(struct block), 0,
                        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    block_type = add_type(module, &spec, NULL);
    return block_type;
}
