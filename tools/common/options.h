/* Parsing a verb's command line with argp, and the values that options take. */
#pragma once

#include <argp.h>
#include <stdbool.h>
#include <stdint.h>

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

/* The whole table of a verb whose only option is --json. Such a verb needs no parser. */
extern const struct argp_option cli_json_options[];

/* The arguments that are left once the options have been parsed. */
struct cli_operands {
    char **items; /* The list ends with NULL. */
    size_t count;
    bool json; /* CLI_OPTION_JSON was given. No parser has to look for it. */
};

/*
 * Parse a verb's options, and check that it has from `least` to `most` operands. A mistake exits
 * with CLI_MISUSE. `input` reaches the parser as state->input, and the parser reports mistakes with
 * cli_misuse(). Write argp's `doc` as "What it does.\vExample:\n  ...".
 */
#define CLI_ANY_NUMBER SIZE_MAX
struct cli_operands cli_parse(const struct argp *argp, int argc, char **argv, void *input,
                              size_t least, size_t most);

/* As cli_parse(), but the first operand ends the options: the rest belong to another program. */
struct cli_operands cli_parse_command(const struct argp *argp, int argc, char **argv, void *input);

/*
 * Each of these parses the value of an option, and exits with CLI_MISUSE if it is bad. `option` is
 * the name for the message, such as "--workers".
 */
uint64_t cli_parse_count(const char *option, const char *text, uint64_t least, uint64_t most);
int cli_parse_device(const char *text);

/* Takes a finite number, written as 0.5, 1e-3 or 1/255. */
double cli_parse_number(const char *option, const char *text);

/* Gives the index of `text` in `names`, a list that ends with NULL. */
size_t cli_parse_choice(const char *option, const char *text, const char *const *names);
