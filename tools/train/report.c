/* What `tenshm train` prints: the trainer's metrics, as a table or as JSON lines. */
#include <inttypes.h>
#include <limits.h>
#include <math.h>
#include <string.h>
#include <sys/ioctl.h>

#include "core/util.h"
#include "tools/common/clock.h"
#include "tools/common/errors.h"
#include "tools/common/output.h"
#include "train.h"

#define ROW_FORMAT "%5s  %-14s %8s %8s %5s  %6s  %9s %8s  %9s %8s"

static struct cli_string format_number(const char *format, double value)
{
    struct cli_string shown = {"-"};
    if (isfinite(value))
        snprintf(shown.text, sizeof(shown.text), format, value);
    return shown;
}

static struct cli_string widths_of(const struct tenshm_hidden *hidden)
{
    struct cli_string shown = {"none"};
    size_t used = 0;
    for (size_t i = 0; i < hidden->count && used < sizeof(shown.text); i++)
        used += snprintf(shown.text + used, sizeof(shown.text) - used, "%s%" PRIu64, i ? "," : "",
                         hidden->widths[i]);
    if (used >= sizeof(shown.text))
        memcpy(shown.text + sizeof(shown.text) - sizeof("..."), "...", sizeof("..."));
    return shown;
}

static void print_heading(void)
{
    printf(ROW_FORMAT "\n", "trial", "hidden", "lr", "decay", "seed", "epoch", "loss", "accuracy",
           "test loss", "accuracy");
}

static void print_row(const struct train_report *report, size_t index)
{
    const struct tenshm_trial *trial = &report->trials[index];
    const struct train_row *row = &report->rows[index];
    char seed[32];
    snprintf(seed, sizeof(seed), "%" PRIu64, trial->seed);
    printf(ROW_FORMAT "%s\n", format_number("%.0f", (double)index).text,
           widths_of(&trial->hidden).text, format_number("%.3g", trial->learning_rate).text,
           format_number("%.3g", trial->weight_decay).text, seed,
           format_number(row->epochs == floor(row->epochs) ? "%.0f" : "%.2f", row->epochs).text,
           format_number("%#.4g", row->train.loss).text,
           format_number("%.2f%%", 100 * row->train.accuracy).text,
           format_number("%#.4g", trial->test.loss).text,
           format_number("%.2f%%", 100 * trial->test.accuracy).text,
           trial->diverged ? "  diverged" : "");
}

static void erase_table(struct train_report *report)
{
    if (report->drawn)
        printf("\x1b[%zuF\x1b[J", report->drawn);
    report->drawn = 0;
}

/* The table is cut to fit the window, as lines that wrap or scroll away cannot be erased. */
static void draw_table(struct train_report *report)
{
    struct winsize window = {0};
    ioctl(STDOUT_FILENO, TIOCGWINSZ, &window);
    size_t shown = tsm_min(report->count, tsm_max(window.ws_row ? window.ws_row : 24, 4) - 3);
    erase_table(report);
    fputs("\x1b[?7l", stdout);
    print_heading();
    for (size_t i = 0; i < shown; i++)
        print_row(report, i);
    if (shown < report->count)
        printf("and %zu more\n", report->count - shown);
    fputs("\x1b[?7h", stdout);
    report->drawn = 1 + shown + (shown < report->count);
}

/* Add the trial's settings to `line`, print it, and release it. */
static int print_with_settings(const struct tenshm_trial *trial, json_t *line)
{
    json_t *hidden = json_array();
    for (size_t i = 0; i < trial->hidden.count; i++)
        json_array_append_new(hidden, json_integer((json_int_t)trial->hidden.widths[i]));
    json_object_update_new(line, json_pack("{so sf sf sI}", "hidden", hidden, "lr",
                                           trial->learning_rate, "weight_decay",
                                           trial->weight_decay, "seed", (json_int_t)trial->seed));
    return cli_print_json(line);
}

static double number_in(const json_t *line, const char *key)
{
    const json_t *value = json_object_get(line, key);
    return json_is_number(value) ? json_number_value(value) : NAN;
}

static bool is_event(const json_t *line, const char *event)
{
    const char *text = json_string_value(json_object_get(line, "event"));
    return text && strcmp(text, event) == 0;
}

static int take_message(struct train_report *report, const struct tenshm_message *message)
{
    json_auto_t *line = json_loadb(message->data, message->size, 0, NULL);
    /* Any process can put a message in a named ring, so ignore one that makes no sense. */
    if (!line || message->tag >= report->count)
        return 0;
    const struct tenshm_trial *trial = &report->trials[message->tag];
    struct train_row *row = &report->rows[message->tag];
    bool step = is_event(line, "step");
    if (is_event(line, "diverged")) {
        erase_table(report);
        fflush(stdout);
        cli_say("trial %" PRIu64 " diverged in epoch %" PRIu64, message->tag, trial->epochs + 1);
    } else {
        row->epochs = number_in(line, "epoch") - (step ? 1 - number_in(line, "progress") : 0);
        row->train = (struct tenshm_score){number_in(line, "loss"), number_in(line, "accuracy")};
    }
    if (report->live || (step && !report->request->options.report_steps))
        return 0;
    if (report->request->json)
        return print_with_settings(trial, json_incref(line));
    print_row(report, message->tag);
    return 0;
}

static void show_whole_epochs(struct train_report *report)
{
    for (size_t i = 0; i < report->count; i++)
        report->rows[i] =
            (struct train_row){(double)report->trials[i].epochs, report->trials[i].train};
}

int train_report_start(struct train_report *report, const struct train_request *request,
                       const struct tenshm_trainer *trainer)
{
    const char *terminal = getenv("TERM");
    *report = (struct train_report){
        .request = request,
        .live = !request->json && !request->options.report_steps && isatty(STDOUT_FILENO) &&
                terminal && strcmp(terminal, "dumb") != 0,
        .started = cli_now(),
    };
    report->trials = tenshm_trainer_trials(trainer, &report->count);
    if (!(report->rows = calloc(report->count, sizeof(*report->rows))))
        return cli_fail_memory();
    show_whole_epochs(report);
    if (!request->json && !report->live)
        print_heading();
    return 0;
}

int train_report_update(struct train_report *report)
{
    char text[TENSHM_METRICS_BYTES];
    struct tenshm_message message;
    int code;
    while ((code = tenshm_ring_get(report->request->options.metrics, text, sizeof(text), 0,
                                   &message)) == 0)
        CLI_TRY(take_message(report, &message));
    if (code != -ETIMEDOUT)
        return code;
    if (report->live)
        draw_table(report);
    return fflush(stdout) == 0 && !ferror(stdout) ? 0 : cli_fail(EIO, "cannot write the output");
}

static int print_result(const struct train_report *report, size_t index)
{
    const struct tenshm_trial *trial = &report->trials[index];
    const char *out = report->request->options.out;
    char path[PATH_MAX + 64];
    bool saved = out && trial->epochs > 0;
    int length = saved ? snprintf(path, sizeof(path), "%s/trial-%zu.safetensors", out, index) : 0;
    return print_with_settings(
        trial, json_pack("{ss sI sI sb so so so so so}", "event", "result", "trial",
                         (json_int_t)index, "epoch", (json_int_t)trial->epochs, "diverged",
                         trial->diverged, "loss", cli_json_number(trial->train.loss), "accuracy",
                         cli_json_number(trial->train.accuracy), "test_loss",
                         cli_json_number(trial->test.loss), "test_accuracy",
                         cli_json_number(trial->test.accuracy), "file",
                         saved ? cli_json_bytes(path, length) : json_null()));
}

/* The trial with the least loss on the test set, or else in training; `count` if there is none. */
static size_t find_best(const struct train_report *report)
{
    size_t best = report->count;
    double least = INFINITY;
    for (size_t i = 0; i < report->count; i++) {
        const struct tenshm_trial *trial = &report->trials[i];
        double loss = report->request->test ? trial->test.loss : trial->train.loss;
        if (!trial->diverged && loss < least) {
            least = loss;
            best = i;
        }
    }
    return best;
}

int train_report_end(struct train_report *report)
{
    for (size_t i = 0; report->request->json && i < report->count; i++)
        CLI_TRY(print_result(report, i));
    if (report->request->json)
        return 0;
    show_whole_epochs(report);
    if (report->live) {
        erase_table(report);
        print_heading();
        for (size_t i = 0; i < report->count; i++)
            print_row(report, i);
    }
    size_t best = find_best(report);
    printf("%zu trial%s in %.2f s", report->count, report->count > 1 ? "s" : "",
           cli_now() - report->started);
    if (report->count > 1 && best < report->count)
        printf("; trial %zu has the least %s loss", best,
               report->request->test ? "test" : "training");
    putchar('\n');
    return 0;
}

void train_report_free(struct train_report *report)
{
    free(report->rows);
}
