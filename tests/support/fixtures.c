#include "fixtures.h"

#include <signal.h>
#include <time.h>

struct tenshm_array vector_of(const char *name, enum tenshm_dtype dtype, uint64_t size, void *data)
{
    return (struct tenshm_array){
        .name = name, .dtype = dtype, .ndim = 1, .shape = {size}, .data = data};
}

struct tenshm_array matrix_of(const char *name, enum tenshm_dtype dtype, uint64_t rows,
                              uint64_t columns, void *data)
{
    return (struct tenshm_array){
        .name = name, .dtype = dtype, .ndim = 2, .shape = {rows, columns}, .data = data};
}

struct tenshm_dataset *create_number(const char *name, int number, unsigned flags)
{
    struct tenshm_array array = vector_of("number", TENSHM_I32, 1, &number);
    struct tenshm_dataset *dataset;
    REQUIRE(tenshm_dataset_create(name, &array, 1, &(struct tenshm_dataset_options){flags},
                                  &dataset) == 0);
    return dataset;
}

int number_in(const struct tenshm_dataset *dataset)
{
    TSM_AUTO_FREE int *number = fetch(tenshm_dataset_array(dataset, "number"));
    return *number;
}

int open_number(const char *name)
{
    struct tenshm_dataset *dataset;
    REQUIRE(tenshm_dataset_open(name, 0, &dataset) == 0);
    int number = number_in(dataset);
    tenshm_dataset_close(dataset);
    return number;
}

void *fetch(const struct tenshm_array *array)
{
    REQUIRE(array);
    size_t size = tenshm_array_bytes(array);
    void *copy = malloc(size + 1);
    REQUIRE(copy && tenshm_copy(copy, TENSHM_HOST, array->data, array->device, size, NULL) == 0);
    return copy;
}

pid_t await_keeper(void)
{
    pid_t keeper;
    ASSERT_EVENTUALLY((keeper = keeper_pid()) > 0);
    return keeper;
}

void kill_keeper(void)
{
    pid_t keeper = await_keeper();
    REQUIRE(kill(keeper, SIGKILL) == 0);
    /* Descriptor 3 has the keeper's lock. Nobody may ever collect the process itself. */
    char descriptor[64];
    snprintf(descriptor, sizeof(descriptor), "/proc/%d/fd/3", keeper);
    ASSERT_EVENTUALLY(access(descriptor, F_OK) != 0);
}

static void ignore(int number)
{
    (void)number;
}

void interrupt_repeatedly(void)
{
    timer_t timer;
    const struct timespec period = {.tv_nsec = 5000000};
    REQUIRE(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore, .sa_flags = SA_RESTART},
                      NULL) == 0);
    REQUIRE(timer_create(CLOCK_MONOTONIC,
                         &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1},
                         &timer) == 0);
    REQUIRE(timer_settime(timer, 0, &(struct itimerspec){period, period}, NULL) == 0);
}
