/* What dicts and lists share: reading an entry of the library's dict, and holding its lock. */
#pragma once

#include "python/ext/codec/codec.h"
#include "python/ext/common/handle.h"

/*
 * Where an entry is read to. A small one goes on the stack. A large one goes into the NumPy array
 * `backing`, and the arrays in its value are then views of that, which saves a second copy.
 */
struct read_buffer {
    struct tenshm_entry entry;
    void *buffer;
    size_t capacity;
    PyObject *backing;
    _Alignas(ITEM_ALIGNMENT) char small[8 * LARGE_ITEM];
};

static inline void read_buffer_release(struct read_buffer *reading)
{
    Py_XDECREF(reading->backing);
}

#define READ_BUFFER(name)                                                                          \
    TSM_CLEANUP(read_buffer_release) struct read_buffer name;                                      \
    (name).buffer = (name).small, (name).capacity = sizeof((name).small), (name).backing = NULL

/* If `*code` says that the buffer was too small, enlarge it and return true: read again. */
bool grow_if_too_small(struct read_buffer *reading, int *code);

/* Read a key's entry, waiting up to `timeout` for the key. */
int look_up(struct handle *handle, struct tenshm_bytes key, double timeout, struct read_buffer *to);

/* Look a key up without copying its value. This fills in the entry's tag, size and version. */
static inline int probe(struct handle *handle, struct tenshm_bytes key, struct tenshm_entry *entry)
{
    char nothing;
    int code = tenshm_dict_get(handle->pointer, key.data, key.size, &nothing, 0, 0, entry);
    return code == -EMSGSIZE ? 0 : code;
}

static inline PyObject *plain_value(const struct read_buffer *reading)
{
    const struct tenshm_entry *entry = &reading->entry;
    return decode_plain(reading->buffer, entry->size, entry->tag, reading->backing);
}

/* Rebuild the value that was read. If it has been `removed`, its loans end. */
PyObject *value_of(PyObject *self, const struct read_buffer *reading, bool removed);

/*
 * Give a key's version, or TENSHM_ABSENT. If its value has loans, also give its plain data in
 * `*lending`, which the caller passes to end_loans() once it has replaced or removed that version.
 */
int find_loans(struct handle *handle, struct tenshm_bytes key, uint64_t *version,
               PyObject **lending);

/* Take the dict's lock, and give the handle, or NULL on failure. */
struct handle *lock_dict(struct handle *handle);
void unlock_dict(struct handle *handle);
TSM_DEFINE_CLEANUP(struct handle, unlock_dict)

/* Declares `locked`, and holds the lock until the end of the scope, or returns `failure`. */
#define LOCK_DICT(owner, failure)                                                                  \
    TSM_CLEANUP(unlock_dict_pointer) struct handle *locked = lock_dict(owner);                     \
    if (!locked)                                                                                   \
    return failure

/*
 * Values that are read under the lock. Unpickling may take any time, so it is left until the lock
 * has been released. A value with loans is the exception, since a writer would end those.
 */
struct value_list {
    PyObject *values;
    PyObject *packed; /* NULL, or a list of the index and the tag of each that is still packed. */
};

void value_list_release(struct value_list *list);

#define VALUE_LIST(name) TSM_CLEANUP(value_list_release) struct value_list name = {PyList_New(0)}

bool value_list_append(struct value_list *list, PyObject *self, const struct read_buffer *reading);

/* Unpack what is left, and give the Python list. */
PyObject *value_list_finish(struct value_list *list, PyObject *self);

/* The methods that both types have. */
PyObject *dict_create(PyObject *type, PyObject *args);
PyObject *dict_open(PyObject *type, PyObject *args);
/* _locked(function, *args) calls the function while it holds the lock. */
PyObject *dict_call_locked(PyObject *self, PyObject *const *args, Py_ssize_t count);
