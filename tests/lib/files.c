/*
 * Loading and saving through the C interface, on the host or with -DON_GPU. The tests in
 * tests/command/formats cover each format in detail.
 */
#include <byteswap.h>
#include <fcntl.h>
#include <ftw.h>
#include <glob.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include "tests/support/fixtures.h"

static const struct tenshm_load_options on_device = {.dataset.device = DEVICE};
static char folder[] = "/var/tmp/tenshm-test-XXXXXX";

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    return remove(path);
}

static void enter_folder(void)
{
    REQUIRE(mkdtemp(folder) && chdir(folder) == 0);
}

static void remove_folder(void)
{
    nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void write_npy(const char *path, const char *header, const void *bytes, size_t size)
{
    FILE *file = fopen(path, "wb");
    REQUIRE(file);
    fprintf(file, "\x93NUMPY\1%c%c%c%s", 0, (int)strlen(header), 0, header);
    REQUIRE(fwrite(bytes, 1, size, file) == size && fclose(file) == 0);
}

static void write_number(const char *path, int number)
{
    write_npy(path, "{'descr': '<i4', 'fortran_order': False, 'shape': (1,)}", &number, 4);
}

static int load(const char *name, const char *path, const struct tenshm_load_options *options,
                struct tenshm_dataset **out)
{
    return tenshm_dataset_load(name, &(struct tenshm_source){path}, 1, options, 10, out);
}

static void assert_bytes(const void *data, int device, const void *expected, size_t size)
{
    TSM_AUTO_FREE char *copy = malloc(size + 1);
    ASSERT_OK(tenshm_copy(copy, TENSHM_HOST, data, device, size, NULL));
    ck_assert(memcmp(copy, expected, size) == 0);
}

static void assert_holds(const struct tenshm_dataset *dataset, const struct tenshm_array *expected)
{
    const struct tenshm_array *array = tenshm_dataset_array(dataset, expected->name);
    ck_assert_msg(array, "%s", tenshm_error());
    ck_assert(array->device == DEVICE && array->dtype == expected->dtype);
    ck_assert(array->ndim == expected->ndim && array->ragged == expected->ragged);
    ck_assert_mem_eq(array->shape, expected->shape, sizeof(array->shape));
    assert_bytes(array->data, array->device, expected->data, tenshm_array_bytes(expected));
    if (array->ragged)
        assert_bytes(array->offsets, array->device, expected->offsets,
                     (expected->records + 1) * sizeof(int64_t));
}

static uint32_t *random_words(size_t count)
{
    uint32_t *words = malloc(count * sizeof(*words));
    uint64_t state = count;
    for (size_t i = 0; i < count; i++)
        words[i] = (uint32_t)random_next(&state) & (i % 64 < 32 ? UINT32_MAX : 1);
    return words;
}

static const char *const saved_names[] = {"a.safetensors", "a.safetensors.lz4"};

/* Create a dataset with every kind of array. The array "large" has `count` words. */
static struct tenshm_dataset *create_every_kind(struct tenshm_array arrays[5], uint32_t *words,
                                                size_t count)
{
    static int64_t offsets[] = {0, 3, 3, 8};
    arrays[0] = vector_of("odd", TENSHM_U8, 7, words);
    arrays[1] = vector_of("large", TENSHM_U32, count, words);
    arrays[2] = vector_of("text", TENSHM_U8, 8, "onethree");
    arrays[2].ragged = TENSHM_RAGGED_TEXT;
    arrays[2].records = 3;
    arrays[2].offsets = offsets;
    arrays[3] = matrix_of("empty", TENSHM_F64, 0, 5, words);
    arrays[4] = matrix_of("unicode", TENSHM_U8, 2, 4, "a\0\0\0b\0\0\0");
    arrays[4].numpy_dtype = "[('letter', '<U1')]";
    struct tenshm_dataset_options options = {0, DEVICE, &(struct tenshm_note){"by", "me"}, 1};
    struct tenshm_dataset *dataset;
    ASSERT_OK(tenshm_dataset_create(NULL, arrays, 5, &options, &dataset));
    return dataset;
}

START_TEST(saved_dataset_loads_as_it_was)
{
    enum { WORDS = 2500001 };
    struct tenshm_array arrays[5];
    TSM_AUTO_FREE uint32_t *words = random_words(WORDS);
    struct tenshm_dataset *dataset = create_every_kind(arrays, words, WORDS), *loaded;
    ASSERT_OK(tenshm_dataset_save(dataset, saved_names[_i], NULL));
    ASSERT_OK(load("again", saved_names[_i], &on_device, &loaded));
    for (size_t i = 0; i < TSM_COUNT(arrays); i++)
        assert_holds(loaded, &arrays[i]);
    ck_assert_str_eq(tenshm_dataset_array(loaded, "unicode")->numpy_dtype, arrays[4].numpy_dtype);
    size_t notes;
    ck_assert_str_eq(tenshm_dataset_metadata(loaded, &notes)->value, "me");
    ck_assert_uint_eq(notes, 1);
    tenshm_dataset_close(loaded);
    tenshm_dataset_close(dataset);
}
END_TEST

static void copy_to_fifo(void *path)
{
    execlp("cp", "cp", path, "fifo", NULL);
    REQUIRE(false);
}

START_TEST(swapped_and_transposed_arrays_arrive_from_files_and_pipes)
{
    enum { ROWS = 3001, COLUMNS = 803, WORDS = ROWS * COLUMNS };
    TSM_AUTO_FREE uint32_t *words = random_words(WORDS);
    TSM_AUTO_FREE uint32_t *stored = malloc(sizeof(*stored) * WORDS);
    for (size_t i = 0; i < WORDS; i++)
        stored[i] = bswap_32(words[i % ROWS * COLUMNS + i / ROWS]);
    write_npy("fortran", "{'descr': '>u4', 'fortran_order': True, 'shape': (3001, 803)}", stored,
              sizeof(*stored) * WORDS);
    for (size_t i = 0; i < WORDS; i++)
        stored[i] = bswap_32(words[i]);
    write_npy("swapped", "{'descr': '>u4', 'fortran_order': False, 'shape': (3001, 803)}", stored,
              sizeof(*stored) * WORDS);
    REQUIRE(mkfifo("fifo", 0600) == 0);
    pid_t writer = child_start(copy_to_fifo, _i ? "fortran" : "swapped");

    const struct tenshm_source sources[] = {{"fortran", "a"}, {"swapped", "b"}, {"fifo", "c"}};
    struct tenshm_dataset *dataset;
    ASSERT_OK(tenshm_dataset_load("set", sources, TSM_COUNT(sources), &on_device, 0, &dataset));
    child_join(writer);
    for (size_t i = 0; i < TSM_COUNT(sources); i++) {
        struct tenshm_array expected =
            matrix_of(sources[i].array, TENSHM_U32, ROWS, COLUMNS, words);
        assert_holds(dataset, &expected);
    }
    ASSERT_OK(tenshm_array_save(tenshm_dataset_array(dataset, "a"), "plain.npy"));
    tenshm_dataset_close(dataset);
    ASSERT_OK(load("plain", "plain.npy", &on_device, &dataset));
    struct tenshm_array expected = matrix_of("data", TENSHM_U32, ROWS, COLUMNS, words);
    assert_holds(dataset, &expected);
    tenshm_dataset_close(dataset);
}
END_TEST

START_TEST(weights_take_new_versions_and_keep_their_metadata)
{
    struct tenshm_load_options first = {
        {0, DEVICE, &(struct tenshm_note){"activation", "relu"}, 1}};
    const struct tenshm_source source = {"w.npy", "number"};
    struct tenshm_weights *one, *two;
    struct tenshm_dataset *mapped;
    write_number("w.npy", 1);
    ASSERT_OK(tenshm_weights_load("policy", &source, 1, &first, &one));
    write_number("w.npy", 2);
    ASSERT_OK(tenshm_weights_load("policy", &source, 1, NULL, &two));
    ASSERT_OK(tenshm_weights_map(one, &mapped));
    ck_assert_int_eq(number_in(mapped), 1);
    ASSERT_OK(tenshm_weights_refresh(one));
    ck_assert(number_in(mapped) == 2 && tenshm_dataset_device(mapped) == DEVICE);
    ck_assert_str_eq(tenshm_dataset_note(mapped, "activation"), "relu");
    ASSERT_FAILS(tenshm_weights_load("policy", &(struct tenshm_source){"w.npy"}, 1, NULL, &two),
                 EINVAL, "'data' is a new array");
    ck_assert_uint_eq(tenshm_weights_latest(one), 2);
    tenshm_weights_close(one);
    tenshm_weights_close(two);
}
END_TEST

/* This progress callback runs while a load waits for the last bytes in its pipe. */
static int create_weights_meanwhile(void *writer, uint64_t done, uint64_t total)
{
    (void)done, (void)total;
    if (*(int *)writer < 0)
        return 0;
    struct tenshm_array array = vector_of("number", TENSHM_I32, 1, &(int){1});
    struct tenshm_dataset_options options = {TENSHM_KEEP, DEVICE};
    struct tenshm_weights *weights;
    REQUIRE(tenshm_weights_create("policy", &array, 1, &options, &weights) == 0);
    tenshm_weights_close(weights);
    REQUIRE(write(*(int *)writer, &(int){2}, sizeof(int)) == sizeof(int));
    tsm_close_fd(writer);
    return 0;
}

START_TEST(load_becomes_a_version_of_weights_that_were_created_meanwhile)
{
    char file[256], path[32];
    int ends[2];
    write_number("w.npy", 0);
    TSM_AUTO_CLOSE int fd = open("w.npy", O_RDONLY | O_CLOEXEC);
    ssize_t header = read(fd, file, sizeof(file)) - (ssize_t)sizeof(int);
    ck_assert(header > 0 && pipe(ends) == 0 && write(ends[1], file, header) == header);
    snprintf(path, sizeof(path), "/dev/fd/%d", ends[0]);
    struct tenshm_load_options options = {{0, DEVICE}, {create_weights_meanwhile, &ends[1]}};
    struct tenshm_weights *weights;
    struct tenshm_dataset *mapped;
    ASSERT_OK(tenshm_weights_load("policy", &(struct tenshm_source){path, "number"}, 1, &options,
                                  &weights));
    ASSERT_OK(tenshm_weights_map(weights, &mapped));
    ck_assert(tenshm_weights_version(weights) == 2 && number_in(mapped) == 2);
    tenshm_weights_close(weights);
}
END_TEST

#ifndef ON_GPU
static struct gate ids;

static size_t count_files(const char *pattern)
{
    glob_t found = {0};
    glob(pattern, GLOB_PERIOD, NULL, &found);
    size_t count = found.gl_pathc;
    globfree(&found);
    return count;
}

static void write_file(const char *path, const void *bytes, size_t size)
{
    TSM_AUTO_CLOSE int fd = open(path, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    REQUIRE(write(fd, bytes, size) == (ssize_t)size && ftruncate(fd, (off_t)size) == 0);
}

static void load_and_send_id(void *unused)
{
    (void)unused;
    struct tenshm_dataset *dataset;
    struct tenshm_load_options kept = {.dataset.flags = TENSHM_KEEP};
    REQUIRE(load("shared", "n.npy", &kept, &dataset) == 0);
    REQUIRE(write(ids.fds[1], &(uint64_t){tenshm_dataset_id(dataset)}, 8) == 8);
}

START_TEST(processes_that_load_at_once_share_one_dataset)
{
    uint64_t received[16];
    write_number("n.npy", 7);
    ids = gate_new();
    run_children(TSM_COUNT(received), load_and_send_id, NULL);
    ck_assert_int_eq(read(ids.fds[0], received, sizeof(received)), sizeof(received));
    for (size_t i = 1; i < TSM_COUNT(received); i++)
        ck_assert_uint_eq(received[i], received[0]);
}
END_TEST

START_TEST(changed_file_is_never_answered_with_old_data)
{
    struct tenshm_dataset *old, *new;
    write_number("n.npy", 1);
    REQUIRE(utimensat(AT_FDCWD, "n.npy", (struct timespec[2]){{1}, {1}}, 0) == 0);
    ASSERT_OK(load("set", "n.npy", NULL, &old));
    struct tenshm_load_options options = {.dataset.flags = TENSHM_KEEP};
    ASSERT_FAILS(load("set", "n.npy", &options, &new), EEXIST, "only while its program runs");
    write_number("n.npy", 2);
    ASSERT_FAILS(load("set", "n.npy", NULL, &new), ESTALE, "replace");
    options.dataset.flags = TENSHM_REPLACE;
    ASSERT_OK(load("set", "n.npy", &options, &new));
    ck_assert_int_eq(*(int *)tenshm_dataset_array(old, "data")->data, 1);
    ck_assert_int_eq(*(int *)tenshm_dataset_array(new, "data")->data, 2);
    tenshm_dataset_close(old);
    tenshm_dataset_close(new);
}
END_TEST

static int cancel_once_filling(void *context, uint64_t done, uint64_t total)
{
    REQUIRE(gettid() == *(pid_t *)context && done <= total);
    return total == 1000 ? -EINTR : 0;
}

START_TEST(progress_can_cancel_a_load_that_waits_on_a_pipe)
{
    REQUIRE(mkfifo("fifo", 0600) == 0);
    TSM_AUTO_CLOSE int writer = open("fifo", O_RDWR | O_CLOEXEC);
    REQUIRE(write(writer, (char[100]){0}, 100) == 100);
    struct tenshm_load_options options = {.progress = {cancel_once_filling, &(pid_t){gettid()}}};
    struct tenshm_source source = {"fifo", .raw = "U8:1000"};
    struct tenshm_dataset *dataset;
    ASSERT_FAILS(tenshm_dataset_load("set", &source, 1, &options, 0, &dataset), EINTR, "cancelled");
    ASSERT_FAILS(tenshm_dataset_open("set", 0, &dataset), ENOENT, "set");
}
END_TEST

static int change_file_then_end_pipe(void *writer, uint64_t done, uint64_t total)
{
    (void)done;
    if (total && *(int *)writer >= 0) {
        REQUIRE(utimensat(AT_FDCWD, "n.npy", (struct timespec[2]){{1}, {1}}, 0) == 0);
        tsm_close_fd(writer);
    }
    return 0;
}

START_TEST(file_that_changes_during_the_load_is_refused)
{
    write_number("n.npy", 1);
    REQUIRE(mkfifo("fifo", 0600) == 0);
    int writer = open("fifo", O_RDWR | O_CLOEXEC);
    REQUIRE(write(writer, (char[100]){0}, 100) == 100);
    struct tenshm_load_options options = {.progress = {change_file_then_end_pipe, &writer}};
    const struct tenshm_source sources[] = {{"n.npy"}, {"fifo", "slow", "U8:100"}};
    struct tenshm_dataset *dataset;
    ASSERT_FAILS(tenshm_dataset_load("set", sources, 2, &options, 0, &dataset), EINVAL,
                 "n.npy: it changed while it was read");
}
END_TEST

static void save_number(void *number)
{
    tenshm_dataset_save(create_number(NULL, *(int *)number, 0), "n.safetensors", NULL);
}

static void assert_only_the_old_file_is_there(void)
{
    struct tenshm_dataset *dataset;
    ASSERT_OK(load(NULL, "n.safetensors", NULL, &dataset));
    ck_assert_int_eq(number_in(dataset), 1);
    ck_assert_uint_eq(count_files("*"), 3); /* The count includes . and .. */
    tenshm_dataset_close(dataset);
}

START_TEST(killed_save_leaves_the_old_file_and_no_other)
{
    child_join(child_start(save_number, &(int){1}));
    child_run_to_fault("save-written", save_number, &(int){2});
    assert_only_the_old_file_is_there();
}
END_TEST

static void save_past_the_file_size_limit(void *unused)
{
    (void)unused;
    struct tenshm_dataset *dataset = create_number(NULL, 2, 0);
    REQUIRE(setrlimit(RLIMIT_FSIZE, &(struct rlimit){50, 50}) == 0);
    REQUIRE(tenshm_dataset_save(dataset, "n.safetensors", NULL) == -EFBIG);
}

START_TEST(failed_save_leaves_the_old_file_and_no_other)
{
    child_join(child_start(save_number, &(int){1}));
    child_join(child_start(save_past_the_file_size_limit, NULL));
    assert_only_the_old_file_is_there();
}
END_TEST

static size_t save_sample(int kind, char *bytes, size_t capacity)
{
    struct tenshm_array arrays[5];
    TSM_AUTO_FREE uint32_t *words = random_words(40);
    struct tenshm_dataset *dataset = create_every_kind(arrays, words, 40);
    const char *path = kind < 2 ? saved_names[kind] : "a.npy";
    ASSERT_OK(kind < 2 ? tenshm_dataset_save(dataset, path, NULL)
                       : tenshm_array_save(&arrays[4], path));
    tenshm_dataset_close(dataset);
    TSM_AUTO_CLOSE int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t size = read(fd, bytes, capacity);
    REQUIRE(size > 0);
    return (size_t)size;
}

static bool is_refused_in_one_line(const char *bytes, size_t size)
{
    struct tenshm_dataset *dataset = NULL;
    write_file("mutant", bytes, size);
    int code = load(NULL, "mutant", NULL, &dataset);
    tenshm_dataset_close(dataset);
    if (code < 0 && (code != -EINVAL || strchr(tenshm_error(), '\n')))
        ck_abort_msg("%d: %s", code, tenshm_error());
    return code < 0;
}

START_TEST(every_truncation_is_refused_and_no_mutation_does_harm)
{
    char seed[4096], mutant[sizeof(seed)];
    size_t size = save_sample(_i, seed, sizeof(seed));
    REQUIRE(!is_refused_in_one_line(seed, size));
    for (size_t kept = 0; kept < size; kept++)
        REQUIRE(is_refused_in_one_line(seed, kept));
    uint64_t state = 1;
    for (int round = 0; round < 2000; round++) {
        memcpy(mutant, seed, size);
        for (int changes = 1 + round % 3; changes > 0; changes--)
            mutant[random_next(&state) % size] =
                round % 2 ? seed[random_next(&state) % size] : (char)random_next(&state);
        is_refused_in_one_line(mutant, size);
    }
}
END_TEST
#endif

int main(void)
{
#ifdef ON_GPU
    require_gpu();
#endif
    TCase *tests = test_case("files");
    tcase_add_checked_fixture(tests, enter_folder, remove_folder);
    tcase_add_loop_test(tests, saved_dataset_loads_as_it_was, 0, 2);
    tcase_add_loop_test(tests, swapped_and_transposed_arrays_arrive_from_files_and_pipes, 0, 2);
    tcase_add_test(tests, weights_take_new_versions_and_keep_their_metadata);
    tcase_add_test(tests, load_becomes_a_version_of_weights_that_were_created_meanwhile);
#ifndef ON_GPU
    tcase_add_test(tests, processes_that_load_at_once_share_one_dataset);
    tcase_add_test(tests, changed_file_is_never_answered_with_old_data);
    tcase_add_test(tests, progress_can_cancel_a_load_that_waits_on_a_pipe);
    tcase_add_test(tests, file_that_changes_during_the_load_is_refused);
    if (HAVE_FAULT_POINTS)
        tcase_add_test(tests, killed_save_leaves_the_old_file_and_no_other);
    tcase_add_test(tests, failed_save_leaves_the_old_file_and_no_other);
    tcase_add_loop_test(tests, every_truncation_is_refused_and_no_mutation_does_harm, 0, 3);
#endif
    return run_case(tests);
}
