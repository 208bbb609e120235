/* Calls the library without the GIL, and lets Ctrl-C or close() end a call that waits. */
#pragma once

#include "python/ext/common/arguments.h"
#include "python/ext/common/errors.h"

/* Make a library call without the GIL, and give its code. */
#define WITHOUT_GIL(call)                                                                          \
    __extension__({                                                                                \
        PyThreadState *thread_ = PyEval_SaveThread();                                              \
        int code_ = (call);                                                                        \
        PyEval_RestoreThread(thread_);                                                             \
        code_;                                                                                     \
    })

/* The time on the monotonic clock. */
double seconds_now(void);

struct handle;

struct wait {
    double timeout;
    int expired;                 /* The code by which the call says that its time is up. */
    const struct handle *handle; /* Optional. Closing it ends the wait. */
    double deadline, slice;
};

void wait_begin(struct wait *wait);

/*
 * Tell whether a call that gave `*code` should be made again. This runs Python's signal handlers.
 * If one of them raises, or the handle has been closed, the code becomes RAISED.
 */
bool wait_again(struct wait *wait, int *code);

/* The timeout to pass to the library inside WAIT() and its variants. */
#define SLICE (wait_.slice)

/*
 * Repeat `call` without the GIL while it gives `expired_code`, for up to `seconds`, and give its
 * last code. With `try_first`, the call is first made with the GIL held and a timeout of 0, which
 * is quicker when there is no need to wait.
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

/* Call one of the library's open functions with the Python arguments (name, timeout). */
#define OPEN(args, function, out)                                                                  \
    __extension__({                                                                                \
        const char *name_;                                                                         \
        double timeout_;                                                                           \
        PyArg_ParseTuple(args, "sO&", &name_, convert_timeout, &timeout_)                          \
            ? WAIT(NULL, timeout_, -ENOENT, function(name_, SLICE, out))                           \
            : RAISED;                                                                              \
    })
