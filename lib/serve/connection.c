#include "serve/connection.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "core/error.h"
#include "core/segment/member.h"

enum {
    SMALLEST_REGION = 8192, /* Holds the most forms, a range, or a message. */
    PROBES_A_TICK = 256,    /* Each is a system call that walks every member's lock. */
};
_Static_assert(SMALLEST_REGION >= sizeof(struct tsm_range), "a range fits any region");

void tsm_guests_init(struct tsm_guests *guests, struct tsm_segment *segment,
                     struct tsm_server_shared *shared, int device)
{
    guests->segment = segment;
    guests->shared = shared;
    guests->device = device;
    guests->end = tsm_round_up(sizeof(*shared), tsm_page_size());
    guests->tail = &guests->first;
}

static void unmap_region(const struct tsm_guests *guests, struct tsm_served_region *region)
{
    TSM_GPU_SCOPE(gpu);
    if (region->for_engine && guests->device != TENSHM_HOST &&
        tsm_gpu_reenter(&gpu, guests->device))
        gpu.cuda->unpin(region->mapping.base);
    tsm_region_unmap(&region->mapping);
    region->for_engine = NULL;
}

static void free_region(const struct tsm_guests *guests, struct tsm_served_region *region)
{
    struct tsm_extent extent = region->mapping.extent;
    unmap_region(guests, region);
    if (extent.size > 0)
        tsm_segment_release(guests->segment, extent.offset, extent.size);
}

static int map_region(const struct tsm_guests *guests, struct tsm_served_region *region)
{
    struct tsm_extent extent = region->mapping.extent;
    TSM_TRY(tsm_segment_reserve(guests->segment, extent.offset, extent.size));
    TSM_TRY(tsm_segment_map(guests->segment, extent.offset, extent.size, true,
                            (void **)&region->mapping.base));
    if (guests->device == TENSHM_HOST) {
        region->for_engine = region->mapping.base;
        return 0;
    }
    TSM_GPU_SCOPE(gpu);
    TSM_TRY(tsm_gpu_enter(&gpu, guests->device));
    return gpu.cuda->pin(region->mapping.base, extent.size, true, (void **)&region->for_engine);
}

/* On failure the old region stays. */
static int replace_region(struct tsm_guests *guests, struct tsm_served_region *region,
                          uint64_t need)
{
    if (need >= (uint64_t)1 << 56)
        return tsm_fail(EINVAL, "the call's shapes are impossibly large");
    /* The slack keeps a client whose requests creep upwards from asking every time. */
    uint64_t step = need > TSM_HUGE_PAGE ? TSM_HUGE_PAGE : tsm_page_size();
    struct tsm_served_region fresh = {
        .mapping.extent = {.offset = tsm_round_up(guests->end, step),
                           .size = tsm_round_up(tsm_max(need + need / 8, SMALLEST_REGION), step)}};
    int code = map_region(guests, &fresh);
    if (code < 0) {
        free_region(guests, &fresh);
        return code;
    }
    guests->end = fresh.mapping.extent.offset + fresh.mapping.extent.size;
    free_region(guests, region);
    *region = fresh;
    return 0;
}

static int resize(struct tsm_guests *guests, struct tsm_guest *guest, uint64_t need)
{
    /* From now on there is somewhere to put a message. */
    if (!guest->answer.for_engine)
        TSM_TRY(replace_region(guests, &guest->answer, 0));
    return replace_region(guests, &guest->request, need);
}

int tsm_guest_declare(struct tsm_guests *guests, struct tsm_guest *guest,
                      const struct tsm_signature *outputs)
{
    uint64_t need = tsm_signature_place(outputs, guest->rows, guest->output_offsets);
    if (!tsm_region_suits(&guest->answer.mapping, need))
        TSM_TRY(replace_region(guests, &guest->answer, need));
    guest->is_declared = true;
    guest->outputs.count = outputs->count;
    memcpy(guest->outputs.forms, outputs->forms, outputs->count * sizeof(outputs->forms[0]));
    tsm_signature_write(outputs, guest->answer.mapping.base);
    return 0;
}

static int read_values(struct tsm_guest *guest, size_t count)
{
    uint64_t offsets[TENSHM_MAX_CALL_ARRAYS];
    TSM_TRY(tsm_signature_read(&guest->inputs, guest->request.mapping.base, count));
    if (tsm_signature_place(&guest->inputs, guest->rows, offsets) >
        guest->request.mapping.extent.size)
        return tsm_fail(EINVAL, "the request is larger than its buffer");
    for (size_t i = 0; i < count; i++)
        guest->input_rows[i] = guest->request.for_engine + offsets[i];
    return 0;
}

static int add_column(const struct tsm_guests *guests, struct tsm_guest *guest, const char *name,
                      uint64_t first_row)
{
    struct tenshm_dataset *dataset = guest->source->dataset;
    const struct tenshm_array *array = tenshm_dataset_array(dataset, name);
    if (!array)
        return -EINVAL;
    size_t index = guest->inputs.count;
    TSM_TRY(tsm_signature_add(&guest->inputs, array));
    if (first_row > array->shape[0] || guest->rows > array->shape[0] - first_row)
        return tsm_fail(ERANGE,
                        "%" PRIu64 " rows from row %" PRIu64 " lie past the %" PRIu64 " of '%s'",
                        guest->rows, first_row, array->shape[0], name);
    if (guests->device != TENSHM_HOST)
        TSM_TRY(tsm_dataset_map(dataset));
    const void *rows;
    TSM_TRY(tsm_dataset_address_on(dataset, guests->device, array->data, &rows));
    guest->input_rows[index] = (const char *)rows + first_row * guest->inputs.row_bytes[index];
    return 0;
}

static int read_range(struct tsm_guests *guests, struct tsm_guest *guest, size_t count)
{
    TSM_TRY(tsm_check_array_count(count));
    struct tsm_range range;
    memcpy(&range, guest->request.mapping.base,
           offsetof(struct tsm_range, arrays) + count * sizeof(range.arrays[0]));
    atomic_signal_fence(memory_order_seq_cst); /* Keeps the compiler from reading it twice. */
    range.dataset[sizeof(range.dataset) - 1] = '\0';
    TSM_TRY(tsm_sources_use(&guests->sources, range.dataset, range.id, &guest->source));
    guest->inputs.count = 0;
    for (size_t i = 0; i < count; i++) {
        range.arrays[i][TENSHM_MAX_CALL_NAME] = '\0';
        TSM_TRY(add_column(guests, guest, range.arrays[i], range.first_row));
    }
    return 0;
}

static int read_request(struct tsm_guests *guests, struct tsm_guest *guest, uint32_t verb,
                        size_t count)
{
    if (!guest->request.for_engine || guest->rows > TSM_MAX_ROWS ||
        (verb != TSM_BY_VALUE && verb != TSM_BY_RANGE))
        return tsm_fail(EINVAL, "the request makes no sense");
    TSM_TRY(verb == TSM_BY_VALUE ? read_values(guest, count) : read_range(guests, guest, count));
    /* Otherwise nothing would bound the number of rows, or the time that they take. */
    for (size_t i = 0; i < count; i++)
        if (guest->inputs.row_bytes[i] > 0)
            return 0;
    return tsm_fail(EINVAL, "the request's rows hold no data");
}

static void post_answer(struct tsm_guests *guests, uint32_t number, uint32_t asked, int code)
{
    struct tsm_seat *seat = &guests->shared->seats[number];
    const struct tsm_guest *guest = guests->by_seat[number];
    seat->code = code;
    if (guest) {
        seat->request = guest->request.mapping.extent;
        seat->answer = guest->answer.mapping.extent;
    }
    /* Pairs with the load in the client's is_answered(). */
    atomic_store_explicit(&seat->answered, asked, memory_order_release);
    guests->to_wake[number / TSM_SEATS_PER_WORD] |= tsm_seat_bit(number);
    guests->any_to_wake = true;
}

static void end_request(struct tsm_guest *guest)
{
    if (guest->source)
        TSM_TAKE(guest->source)->users--;
    free(TSM_TAKE(guest->message));
    guest->code = 0;
    guest->busy = false;
}

void tsm_guest_fail(struct tsm_guest *guest, int code)
{
    if (guest->code < 0)
        return;
    guest->code = code;
    guest->message = strdup(tenshm_error());
}

void tsm_guest_answer(struct tsm_guests *guests, struct tsm_guest *guest, uint64_t version)
{
    struct tsm_seat *seat = &guests->shared->seats[guest->seat];
    struct tsm_counters *counters = &guests->shared->counters;
    if (guest->code < 0 && guest->answer.for_engine)
        snprintf(guest->answer.mapping.base, TSM_ERROR_SIZE, "%s",
                 guest->message ? guest->message : "the server is out of memory");
    tsm_count(&counters->requests, 1);
    tsm_count(guest->code < 0 ? &counters->failures : &counters->rows,
              guest->code < 0 ? 1 : guest->rows);
    seat->output_count = (uint32_t)guest->outputs.count;
    seat->version = version;
    post_answer(guests, guest->seat, guest->heard, guest->code);
    end_request(guest);
}

static void vacate(struct tsm_guests *guests, uint32_t number)
{
    struct tsm_guest *guest = guests->by_seat[number];
    if (guest && guest->busy) { /* A later tick comes back to it. */
        tsm_guest_fail(guest, tsm_fail(ECANCELED, "the client has left"));
        return;
    }
    if (guest) {
        free_region(guests, &guest->request);
        free_region(guests, &guest->answer);
        free(TSM_TAKE(guests->by_seat[number]));
        guests->count--;
    }
    struct tsm_seat *seat = &guests->shared->seats[number];
    seat->request = seat->answer = (struct tsm_extent){0};
    atomic_store(&seat->left, 0);
    atomic_store(&seat->asked, 0);
    atomic_store(&seat->answered, 0);
    atomic_store(&seat->owner, 0); /* Last, as it lets the next client in. */
}

static struct tsm_guest *admit(struct tsm_guests *guests, uint32_t number)
{
    struct tsm_guest *guest = guests->by_seat[number] = calloc(1, sizeof(*guest));
    if (guest) {
        guest->seat = number;
        guests->count++;
    }
    return guest;
}

static void hear(struct tsm_guests *guests, uint32_t number)
{
    struct tsm_seat *seat = &guests->shared->seats[number];
    if (atomic_load_explicit(&seat->left, memory_order_acquire)) {
        vacate(guests, number);
        return;
    }
    /* Pairs with the store in the client's ask(); the rest of the request is then readable. */
    uint32_t asked = atomic_load_explicit(&seat->asked, memory_order_acquire);
    struct tsm_guest *guest = guests->by_seat[number];
    if (guest ? guest->busy || asked == guest->heard : asked == 0)
        return;
    if (!guest && !(guest = admit(guests, number))) {
        post_answer(guests, number, asked, -ENOMEM);
        return;
    }
    guest->heard = asked;
    guest->rows = atomic_load_explicit(&seat->rows, memory_order_relaxed);
    uint32_t verb = atomic_load_explicit(&seat->verb, memory_order_relaxed);
    if (verb == TSM_RESIZE) {
        post_answer(guests, number, asked, resize(guests, guest, guest->rows));
        return;
    }
    int code = read_request(guests, guest, verb,
                            atomic_load_explicit(&seat->input_count, memory_order_relaxed));
    if (code < 0) {
        tsm_guest_fail(guest, code);
        tsm_guest_answer(guests, guest, 0);
        return;
    }
    guest->busy = true;
    guest->goes_alone = guest->is_declared = false;
    guest->rows_started = 0;
    tsm_guests_enqueue(guests, guests->tail, guest);
}

/* Clients can write the count, so it is clamped. Relaxed: a stale one only delays a look. */
static uint32_t seats_used(const struct tsm_guests *guests)
{
    uint32_t used = atomic_load_explicit(&guests->shared->seats_used, memory_order_relaxed);
    return (uint32_t)tsm_min(used, TENSHM_MAX_CLIENTS);
}

static uint32_t words_used(const struct tsm_guests *guests)
{
    return (seats_used(guests) + TSM_SEATS_PER_WORD - 1) / TSM_SEATS_PER_WORD;
}

bool tsm_guests_are_calling(const struct tsm_guests *guests)
{
    for (uint32_t word = words_used(guests); word-- > 0;)
        if (atomic_load_explicit(&guests->shared->bells[word], memory_order_relaxed))
            return true;
    return false;
}

void tsm_guests_listen(struct tsm_guests *guests)
{
    for (uint32_t word = 0, words = words_used(guests); word < words; word++) {
        _Atomic uint32_t *bells = &guests->shared->bells[word];
        if (!atomic_load_explicit(bells, memory_order_relaxed))
            continue;
        /* Pairs with the client's ring_bell(). */
        uint32_t rung = atomic_exchange_explicit(bells, 0, memory_order_acquire);
        uint32_t first = word * TSM_SEATS_PER_WORD;
        /* Each seat is in another core's cache, so let the misses overlap. */
        for (uint32_t left = rung; left; left &= left - 1)
            __builtin_prefetch(&guests->shared->seats[first + (uint32_t)__builtin_ctz(left)]);
        for (; rung; rung &= rung - 1)
            hear(guests, first + (uint32_t)__builtin_ctz(rung));
    }
    tsm_guests_wake(guests);
}

void tsm_guests_wake(struct tsm_guests *guests)
{
    if (!guests->any_to_wake)
        return;
    guests->any_to_wake = false;
    atomic_thread_fence(
        memory_order_seq_cst); /* Pairs with the one in the client's sleep_until(). */
    for (uint32_t word = 0, words = words_used(guests); word < words; word++) {
        _Atomic uint32_t *sleepers = &guests->shared->sleepers[word];
        uint32_t asleep =
            guests->to_wake[word] & atomic_load_explicit(sleepers, memory_order_relaxed);
        guests->to_wake[word] = 0;
        if (asleep) {
            atomic_fetch_and_explicit(sleepers, ~asleep, memory_order_relaxed);
            int64_t started = tsm_now();
            tsm_futex_wake(sleepers, INT_MAX, asleep);
            guests->time_waking += tsm_now() - started;
        }
    }
}

void tsm_guests_wake_all(struct tsm_guests *guests)
{
    memset(guests->to_wake, 0xff, sizeof(guests->to_wake));
    guests->any_to_wake = true;
    tsm_guests_wake(guests);
}

void tsm_guests_tidy(struct tsm_guests *guests)
{
    uint32_t used = seats_used(guests);
    for (uint32_t step = 0; step < tsm_min(used, PROBES_A_TICK); step++) {
        uint32_t number = guests->next_to_probe++ % used;
        const struct tsm_seat *seat = &guests->shared->seats[number];
        uint64_t owner = atomic_load(&seat->owner);
        if (owner && (atomic_load(&seat->left) || !tsm_member_is_alive(guests->segment, owner)))
            vacate(guests, number);
    }
    tsm_sources_tidy(&guests->sources);
}

void tsm_guests_close(struct tsm_guests *guests)
{
    /* The pages stay, since clients may be reading their answers. They go with the file. */
    for (uint32_t number = 0; number < TENSHM_MAX_CLIENTS; number++) {
        struct tsm_guest *guest = TSM_TAKE(guests->by_seat[number]);
        if (!guest)
            continue;
        end_request(guest);
        unmap_region(guests, &guest->request);
        unmap_region(guests, &guest->answer);
        free(guest);
    }
    tsm_sources_close(&guests->sources);
}
