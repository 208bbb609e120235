/*
 * What the files of tenshm._core share. A function that returns a pointer gives NULL with an
 * exception set, and one that returns bool gives false; an int is one of the library's codes.
 */
#pragma once

#define Py_LIMITED_API 0x030b0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <ctype.h>
#include <math.h>
#include <string.h>

/* Newer headers define this in a way that is wrong for Python 3.11, where None can be freed. */
#undef Py_RETURN_NONE

#include "core/util.h"
#include "tenshm.h"

static inline void drop_reference(PyObject **object)
{
    Py_XDECREF(*object);
}

#define OWNED TSM_CLEANUP(drop_reference)
#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* ---- call.c: errors, arguments and waits --------------------------------------------------- */

/* A code beside the library's, for a failure whose Python exception is already set. */
#define RAISED (-4096)

bool errors_init(PyObject *module);

/* Raise the exception for a code and tenshm_error(). Returns NULL. */
PyObject *raise_code(int code);

/* None for 0, else raise_code(). */
PyObject *none_or_raise(int code);

/* The exception that is being raised, which is cleared. */
PyObject *take_exception(void);

/* Text from the library, which may have been cut in the middle of a character. */
PyObject *lenient_text(const char *text);

/* For "O&": None or a number of seconds, into a double. */
int convert_timeout(PyObject *object, void *seconds);

/* For "O&": an int, into a pointer. */
int convert_pointer(PyObject *object, void *pointer);

/* Sort a METH_FASTCALL's arguments by `names`, into `values`, which holds the defaults. */
bool parse_fast(const char *function, const char *const *names, Py_ssize_t required,
                PyObject *const *args, Py_ssize_t count, PyObject *keywords, PyObject **values);

/* The code of a library call, made without the GIL. */
#define WITHOUT_GIL(call)                                                                          \
    __extension__({                                                                                \
        PyThreadState *thread_ = PyEval_SaveThread();                                              \
        int code_ = (call);                                                                        \
        PyEval_RestoreThread(thread_);                                                             \
        code_;                                                                                     \
    })

/* On the monotonic clock. */
double seconds_now(void);

struct handle;

struct wait {
    double timeout;
    int expired;                 /* The code by which the call says that its time is up. */
    const struct handle *handle; /* Optional. Closing it ends the wait. */
    double deadline, slice;
};

void wait_begin(struct wait *wait);

/* Whether to call again after `*code`. Runs signal handlers, and may make the code RAISED. */
bool wait_again(struct wait *wait, int *code);

#define SLICE (wait_.slice)

/*
 * The code of `call`, which takes SLICE as its timeout, repeated without the GIL until `seconds`
 * have passed. With `try_first` it is first made with the GIL and a timeout of 0.
 */
#define WAIT_FOR(try_first, owner, seconds, expired_code, call)                                    \
    __extension__({                                                                                \
        struct wait wait_ = {.timeout = (seconds), .expired = (expired_code), .handle = (owner)};  \
        bool tried_ = (try_first);                                                                 \
        int result_ = tried_ ? (call) : wait_.expired;                                             \
        if (result_ == wait_.expired && (wait_.timeout > 0 || !tried_)) {                          \
            wait_begin(&wait_);                                                                    \
            do                                                                                     \
                result_ = WITHOUT_GIL(call);                                                       \
            while (wait_again(&wait_, &result_));                                                  \
        }                                                                                          \
        result_;                                                                                   \
    })
#define WAIT(...) WAIT_FOR(false, __VA_ARGS__)
#define TRY_THEN_WAIT(...) WAIT_FOR(true, __VA_ARGS__)

/* The code of one of the library's open functions, for the arguments (name, timeout). */
#define OPEN(args, function, out)                                                                  \
    __extension__({                                                                                \
        const char *name_;                                                                         \
        double timeout_;                                                                           \
        PyArg_ParseTuple(args, "sO&", &name_, convert_timeout, &timeout_)                          \
            ? WAIT(NULL, timeout_, -ENOENT, function(name_, SLICE, out))                           \
            : RAISED;                                                                              \
    })

/* ---- handle.c ------------------------------------------------------------------------------ */

/*
 * The base of every type that wraps one of the library's handles. Views and calls in progress are
 * its users, counted under the GIL, and close() takes effect when the last of them has gone.
 */
struct handle {
    PyObject ob_base;
    void *pointer;
    void (*release)(struct handle *handle);
    PyObject *name;
    uint64_t id;
    size_t users;
    bool closed;
};

extern PyTypeObject *handle_type, *dataset_type, *weights_type, *view_type;

/* Create a type and add it to the module. */
PyTypeObject *add_type(PyObject *module, PyType_Spec *spec, PyTypeObject *base);

/* As add_type(), for a kind of handle with no slots. A `size` of 0 is that of struct handle. */
PyTypeObject *add_handle_type(PyObject *module, const char *name, int size, PyMethodDef *methods);

/* The end of a tp_dealloc. */
void free_instance(PyObject *self);

/* An instance of `type` that owns `pointer`, even on failure. */
PyObject *handle_new(PyObject *type, void *pointer, void (*release)(struct handle *),
                     const char *name, uint64_t id);

/* Become a user, or raise if it is closed. */
struct handle *handle_enter(PyObject *self);
void handle_leave(struct handle *handle);
PyObject *raise_closed(const struct handle *handle);

TSM_DEFINE_CLEANUP(struct handle, handle_leave)

/* Declares `handle` as a user of `self` until the end of the scope, or returns NULL. */
#define ENTER(self)                                                                                \
    TSM_CLEANUP(handle_leave_pointer) struct handle *handle = handle_enter(self);                  \
    if (!handle)                                                                                   \
    return NULL

/* Defines wrap(), which gives an instance of `type` that owns the object, or raises for `code`. */
#define DEFINE_WRAP(kind)                                                                          \
    static void release(struct handle *handle)                                                     \
    {                                                                                              \
        tenshm_##kind##_close(handle->pointer);                                                    \
    }                                                                                              \
    static PyObject *wrap(PyObject *type, int code, struct tenshm_##kind *object)                  \
    {                                                                                              \
        return code < 0 ? raise_code(code)                                                         \
                        : handle_new(type, object, release, tenshm_##kind##_name(object),          \
                                     tenshm_##kind##_id(object));                                  \
    }

/* Defines open_by_name(), the class method _open(name, timeout). */
#define DEFINE_OPEN(kind, wrapper)                                                                 \
    static PyObject *open_by_name(PyObject *type, PyObject *args)                                  \
    {                                                                                              \
        struct tenshm_##kind *object = NULL;                                                       \
        int code = OPEN(args, tenshm_##kind##_open, &object);                                      \
        return wrapper(type, code, object);                                                        \
    }

#define SUBTYPE_FLAGS (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION)

/* ---- arrays.c ------------------------------------------------------------------------------ */

/* Arrays that point into Python objects, which must outlive it. */
struct borrowed {
    struct tenshm_array *arrays;
    size_t count;
    Py_buffer *buffers; /* Two for each array: its values and its offsets. */
};

/* Describe a contiguous buffer, which needs PyBuffer_Release() even on failure. */
bool borrow_buffer(PyObject *object, Py_buffer *buffer, struct tenshm_array *array);

/* Describe a tuple of _arrays.Entry. */
bool borrow_entries(PyObject *entries, struct borrowed *out);
void borrowed_release(struct borrowed *borrowed);

#define BORROWED TSM_CLEANUP(borrowed_release)

/* The dtype of a buffer's elements, or 0 if it is none of the library's. */
enum tenshm_dtype buffer_dtype(const Py_buffer *buffer);

/* The struct module's format for a dtype, or NULL if NumPy lacks it. */
const char *dtype_format(enum tenshm_dtype dtype);

PyObject *shape_tuple(const struct tenshm_array *array);

/* A new NumPy array of that dtype and shape, or a View if NumPy lacks the dtype. */
PyObject *array_allocate(const struct tenshm_array *like, void **data);

/* A NumPy array of that dtype and shape in another object's memory, from byte `offset` on. */
PyObject *array_over(const struct tenshm_array *like, PyObject *memory, size_t offset);

/* ---- block.c ------------------------------------------------------------------------------- */

#define LARGE_BLOCK (256 * (size_t)1024)

/* A writable buffer of at least `size` bytes, itself at least LARGE_BLOCK, with any contents. */
PyObject *block_new(size_t size, void **data);

/* ---- view.c and dlpack.c ------------------------------------------------------------------- */

struct view {
    PyObject ob_base;
    struct tenshm_array array; /* Its strings are not used. */
    PyObject *owner;           /* A handle, of which the view is a user, or plain memory. */
    bool writable;
    Py_ssize_t shape[TENSHM_MAX_DIMS], strides[TENSHM_MAX_DIMS];
};

PyObject *view_new(const struct tenshm_array *array, PyObject *owner, bool writable);

PyObject *dlpack_export(PyObject *view, PyObject *args, PyObject *keywords);
PyObject *dlpack_device(PyObject *view, PyObject *unused);

/* Describe the tensor in a capsule, which is left unconsumed. */
bool dlpack_borrow(PyObject *capsule, struct tenshm_array *out);

/* ---- contents.c: what datasets and weights have in common ---------------------------------- */

struct options {
    struct tenshm_dataset_options dataset;
    struct tenshm_note *notes;
};

/* Read the tuple (flags, device, metadata, stream), which must outlive the result. */
bool options_parse(PyObject *tuple, struct options *out);
void options_release(struct options *options);

#define OPTIONS TSM_CLEANUP(options_release)

struct contents {
    const char *name;
    struct borrowed input;
    struct options options;
};

/* Read the arguments (name, entries, options), which must outlive the result. */
bool contents_parse(PyObject *args, struct contents *out);
void contents_release(struct contents *contents);

/* The code of a function like tenshm_dataset_create(), for those arguments. */
#define CREATE(args, function, out)                                                                \
    __extension__({                                                                                \
        TSM_CLEANUP(contents_release) struct contents new_ = {0};                                  \
        contents_parse(args, &new_)                                                                \
            ? WITHOUT_GIL(function(new_.name, new_.input.arrays, new_.input.count,                 \
                                   &new_.options.dataset, out))                                    \
            : RAISED;                                                                              \
    })

PyObject *dataset_names(const struct tenshm_dataset *dataset);
PyObject *dataset_notes(const struct tenshm_dataset *dataset);

/* An array as an _arrays.Entry, whose views are users of `owner`. */
PyObject *dataset_entry(struct tenshm_dataset *dataset, const char *name, PyObject *owner);

/* ---- dataset.c ----------------------------------------------------------------------------- */

/* An instance of `type` that owns `dataset`, unless `code` is a failure. */
PyObject *dataset_wrap(PyObject *type, int code, struct tenshm_dataset *dataset);

/* ---- serve.c and graph.c ------------------------------------------------------------------- */

/* The tuple (names, arrays): new arrays like `arrays`, whose memory `data` receives. */
PyObject *allocate_all(const struct tenshm_array *arrays, size_t count, void **data);

/*
 * Call an engine's function, which gives entries or the text of an exception. `*result` owns what
 * `out` points into. `args` may be NULL, with an exception set.
 */
int call_for_entries(PyObject *function, PyObject *args, PyObject **result, struct borrowed *out);

/*
 * Turn the callback engine of `function` into a graph engine, or destroy it. `settings` is the
 * tuple (device, graphs, mirrors, seed).
 */
bool graph_engine_init(struct tenshm_engine *engine, PyObject *function, PyObject *settings);

/* ---- Each file's part of the module -------------------------------------------------------- */

bool handle_init(PyObject *module);
bool block_init(PyObject *module);
bool view_init(PyObject *module);
bool strings_init(PyObject *module);
bool referents_init(PyObject *module);
bool dataset_init(PyObject *module);
bool weights_init(PyObject *module);
bool serve_init(PyObject *module);
bool client_init(PyObject *module);
bool graph_init(PyObject *module);
bool replay_init(PyObject *module);
bool ring_init(PyObject *module);
bool queue_init(PyObject *module);
bool dict_init(PyObject *module);
bool workers_init(PyObject *module);
bool trainer_init(PyObject *module);

/* The module's redeem(), for a tuple of loans. */
PyObject *redeem_loans(PyObject *module, PyObject *loans);
