/* C11's atomic operations on an lvalue, short enough to read, and with the order still explicit. */
#pragma once

#include <stdatomic.h>

#define LOAD(object, order) atomic_load_explicit(&(object), memory_order_##order)
#define STORE(object, value, order) atomic_store_explicit(&(object), value, memory_order_##order)
#define EXCHANGE(object, value, order)                                                             \
    atomic_exchange_explicit(&(object), value, memory_order_##order)
#define FETCH(operation, object, value, order)                                                     \
    atomic_fetch_##operation##_explicit(&(object), value, memory_order_##order)
#define FENCE(order) atomic_thread_fence(memory_order_##order)

/* Whether `object` was `from` and is now `to`. Failure orders nothing. */
#define CAS(object, from, to, order)                                                               \
    __extension__({                                                                                \
        __typeof__((void)0, (object)) expected_ = (from);                                          \
        atomic_compare_exchange_strong_explicit(&(object), &expected_, to, memory_order_##order,   \
                                                memory_order_relaxed);                             \
    })

#define LIKELY(condition) __builtin_expect(!!(condition), 1)
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

/* For the steps of a fast path, and for what is kept out of one. */
#define TSM_HOT static inline __attribute__((always_inline))
#define TSM_COLD __attribute__((noinline, cold))

/* Ask for a cache line in a state that lets us write to it. */
TSM_HOT void tsm_prefetch_to_write(const void *address)
{
#if defined(__x86_64__)
    __asm__("prefetchw %0" : : "m"(*(const char *)address)); /* The builtin needs -mprfchw. */
#else
    __builtin_prefetch(address, 1);
#endif
}

/* Keeps words with different writers apart. Processors fetch cache lines in pairs. */
#define TSM_CACHE_ALIGNED _Alignas(128)
