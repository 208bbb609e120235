#include "options.h"

#include <ctype.h>
#include <math.h>
#include <string.h>

#include "core/util.h"
#include "errors.h"
#include "output.h"

enum { MAX_ORDINAL = 1023 };

const struct argp_option cli_json_options[] = {CLI_OPTION_JSON, {0}};

/* The state of the parse in progress. It cannot go in argp's `input`, which the verb uses. */
static struct {
    argp_parser_t verb_parser;
    bool json;
} parsing;

static error_t parse_option(int key, char *value, struct argp_state *state)
{
    error_t result =
        parsing.verb_parser ? parsing.verb_parser(key, value, state) : ARGP_ERR_UNKNOWN;
    parsing.json |= key == CLI_KEY_JSON;
    return key == CLI_KEY_JSON ? 0 : result;
}

static struct cli_operands parse(const struct argp *verb, int argc, char **argv, void *input,
                                 unsigned flags)
{
    struct argp argp = *verb;
    argp.parser = parse_option;
    parsing.verb_parser = verb->parser;
    parsing.json = false;
    int first = argc;
    argp_err_exit_status = CLI_MISUSE;
    error_t failure = argp_parse(&argp, argc, argv, flags, &first, input);
    if (failure)
        cli_misuse("%s", strerror(failure));
    return (struct cli_operands){argv + first, (size_t)(argc - first), parsing.json};
}

struct cli_operands cli_parse(const struct argp *argp, int argc, char **argv, void *input,
                              size_t least, size_t most)
{
    struct cli_operands operands = parse(argp, argc, argv, input, 0);
    if (operands.count < least)
        cli_misuse("expected %s", argp->args_doc);
    if (operands.count > most)
        cli_misuse("did not expect '%s'", operands.items[most]);
    return operands;
}

struct cli_operands cli_parse_command(const struct argp *argp, int argc, char **argv, void *input)
{
    struct cli_operands operands = parse(argp, argc, argv, input, ARGP_IN_ORDER);
    if (operands.count == 0)
        cli_misuse("expected %s", argp->args_doc);
    return operands;
}

uint64_t cli_parse_count(const char *option, const char *text, uint64_t least, uint64_t most)
{
    char *end;
    errno = 0;
    uint64_t value = strtoull(text, &end, 10);
    if (!isdigit((unsigned char)text[0]) || *end || errno || value < least || value > most)
        cli_misuse("%s takes a whole number from %s to %s, not '%s'", option,
                   cli_grouped(least).text, cli_grouped(most).text, text);
    return value;
}

double cli_parse_number(const char *option, const char *text)
{
    char *end;
    double value = strtod(text, &end);
    if (end != text && *end == '/')
        value /= strtod(end + 1, &end);
    if (end == text || *end || !isfinite(value))
        cli_misuse("%s takes a number such as 0.5, 1e-3 or 1/255, not '%s'", option, text);
    return value;
}

size_t cli_parse_choice(const char *option, const char *text, const char *const *names)
{
    char choices[256] = "";
    for (size_t i = 0; names[i]; i++) {
        if (strcmp(text, names[i]) == 0)
            return i;
        size_t used = strlen(choices);
        const char *separator = names[i + 1] ? ", " : " or ";
        snprintf(choices + used, sizeof(choices) - used, "%s%s", i ? separator : "", names[i]);
    }
    cli_misuse("%s takes %s, not '%s'", option, choices, text);
}

int cli_parse_device(const char *text)
{
    static const char prefix[] = "cuda:";
    if (strncmp(text, prefix, strlen(prefix)) == 0)
        return TENSHM_CUDA(
            (int)cli_parse_count("--device cuda:", text + strlen(prefix), 0, MAX_ORDINAL));
    /* "cuda:N" is listed only for the error message, since the branch above has handled it. */
    static const char *const names[] = {"auto", "cpu", "cuda", "cuda:N", NULL};
    static const int devices[TSM_COUNT(names)] = {TENSHM_AUTO, TENSHM_HOST, TENSHM_CUDA(0)};
    return devices[cli_parse_choice("--device", text, names)];
}
