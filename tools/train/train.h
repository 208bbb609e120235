/* The parts of `tenshm train`. */
#pragma once

#include "tools/common/cli.h"

/* The command line. */
struct train_request {
    struct tenshm_train_options options; /* But for the handles, which these name: */
    const char *dataset, *test, *init, *metrics;
    bool json;
};

void train_parse(int argc, char **argv, struct train_request *request);
void train_request_free(struct train_request *request);

/* What the ring has told of a trial. */
struct train_row {
    double epochs; /* With the part of one that is under way. */
    struct tenshm_score train;
};

/* The progress table, or the JSON lines. */
struct train_report {
    const struct train_request *request;
    const struct tenshm_trial *trials;
    size_t count;
    struct train_row *rows;
    bool live;    /* The table is drawn over itself. */
    size_t drawn; /* Lines of it. */
    double started;
};

int train_report_start(struct train_report *report, const struct train_request *request,
                       const struct tenshm_trainer *trainer);

/* Show all that is in the ring. */
int train_report_update(struct train_report *report);

/* Show each trial's last whole epoch. */
int train_report_end(struct train_report *report);

void train_report_free(struct train_report *report);
