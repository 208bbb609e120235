/* What the verbs share: options, errors, Ctrl-C, and output that is safe for a terminal. */
#pragma once

#include <argp.h>
#include <errno.h>
#include <jansson.h>
#include <stdio.h>

#include "core/util.h"
#include "tenshm.h"

/* ---- Failing ------------------------------------------------------------------------------- */

enum { CLI_FAILURE = 1, CLI_MISUSE = 2 };

/* return cli_fail(EINVAL, "the cause; the remedy"); */
#define cli_fail(code, ...) (tenshm_error_set(__VA_ARGS__), -(code))
#define cli_fail_memory() cli_fail(ENOMEM, "out of memory")

#define CLI_TRY(call)                                                                              \
    do {                                                                                           \
        int cli_code_ = (call);                                                                    \
        if (cli_code_ < 0)                                                                         \
            return cli_code_;                                                                      \
    } while (0)

/* One line on stderr, after "tenshm VERB: ". Users' text in it is made safe. */
void cli_say(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Say what is wrong with the command line, point to --help, and exit with CLI_MISUSE. */
_Noreturn void cli_misuse(const char *format, ...) __attribute__((format(printf, 1, 2)));

/*
 * The exit status for a verb's result: a negative errno prints tenshm_error() and gives
 * CLI_FAILURE, as does output that could not be written. After Ctrl-C, it dies of the signal.
 */
int cli_finish(int result);

/* ---- Options ------------------------------------------------------------------------------- */

/* Entries for a verb's own table of options. */
enum { CLI_KEY_JSON = 0x1000, CLI_KEY_DEVICE };
#define CLI_OPTION_JSON                                                                            \
    {                                                                                              \
        "json", CLI_KEY_JSON, NULL, 0, "Print JSON"                                                \
    }
#define CLI_OPTION_DEVICE                                                                          \
    {                                                                                              \
        "device", CLI_KEY_DEVICE, "DEVICE", 0, "auto (the default), cpu or cuda[:N]"               \
    }

/* The whole table of a verb whose only option is --json. It needs no parser. */
extern const struct argp_option cli_json_options[];

/*
 * Parse a verb's options, or exit. `input` reaches the parser as state->input, and the parser
 * reports mistakes with cli_misuse(). Write argp's `doc` as "What it does.\vExample:\n  ...".
 * Gives the operands, which end with NULL, after checking that there are `least` to `most`.
 */
struct cli_operands {
    char **at;
    size_t count;
    bool json; /* CLI_OPTION_JSON was given. No parser has to look for it. */
};
#define CLI_ANY_NUMBER SIZE_MAX
struct cli_operands cli_parse(const struct argp *argp, int argc, char **argv, void *input,
                              size_t least, size_t most);

/* As cli_parse(), but the first operand ends the options: the rest is another program's. */
struct cli_operands cli_parse_command(const struct argp *argp, int argc, char **argv, void *input);

/* The value of `option`, such as "--workers". Each exits with CLI_MISUSE for a bad one. */
uint64_t cli_parse_count(const char *option, const char *text, uint64_t least, uint64_t most);
double cli_parse_number(const char *option, const char *text); /* 0.5, 1e-3 or 1/255; finite. */
size_t cli_parse_choice(const char *option, const char *text, const char *const *null_ended);
int cli_parse_device(const char *text);

/* ---- Devices ------------------------------------------------------------------------------- */

/*
 * Turn TENSHM_AUTO into a device and say which, and check any other. This starts the CUDA driver,
 * so a child that is forked afterwards cannot use the GPU.
 */
int cli_choose_device(int *device);

/* The same for a place to keep arrays: auto passes over a GPU that cannot share its memory. */
int cli_choose_memory(int *device);

/* ---- Ctrl-C -------------------------------------------------------------------------------- */

/*
 * From now on SIGINT, SIGTERM and SIGHUP end waits with -EINTR rather than kill, and call `notify`,
 * if given, in the handler. A second signal of the same kind kills.
 */
void cli_catch_interrupts(void (*notify)(void));

/* The signal that was caught, or 0. Check it in every loop: it may arrive between two waits. */
int cli_interrupted(void);

/* Whether to act on a signal: all but a SIGHUP that nohup has shut out. */
bool cli_heeds(int number);

/* A shell stops its script after Ctrl-C only if the command died of the signal. */
void cli_die_of(int number);

/* ---- Time ---------------------------------------------------------------------------------- */

/* CLOCK_MONOTONIC, in seconds. */
double cli_now(void);

/* ---- Output -------------------------------------------------------------------------------- */

/* Returned by value, so that it can be used in place: printf("%s", cli_size(n).text). */
struct cli_short {
    char text[32];
};
struct cli_short cli_size(uint64_t bytes);    /* "512 B", "3.8 MiB" */
struct cli_short cli_grouped(uint64_t count); /* "1,000,000" */
struct cli_short cli_device_name(int device); /* "cpu", "cuda:0"; "cuda" for TENSHM_AUTO */

/* Write users' bytes, with control characters and broken UTF-8 as \n, \x1b and the like. */
void cli_put_bytes(FILE *stream, const void *bytes, size_t size);
void cli_put_text(FILE *stream, const char *text);

/* The columns that cli_put_text() takes. */
int cli_text_width(const char *text);

/* A JSON string. Bytes that are not UTF-8, which JSON cannot hold, are escaped as above. */
json_t *cli_json_bytes(const void *bytes, size_t size);

/* A JSON number, or null for NaN and the infinities. */
json_t *cli_json_number(double value);

/* Print `value` as one line of ASCII and release it. Fails for NULL, as json_pack() may give. */
int cli_print_json(json_t *value);

/* ---- Cleanup, as in TSM_CLEANUP(tenshm_dataset_close_pointer) ------------------------------- */

TSM_DEFINE_CLEANUP(struct tenshm_dataset, tenshm_dataset_close)
TSM_DEFINE_CLEANUP(struct tenshm_weights, tenshm_weights_close)
