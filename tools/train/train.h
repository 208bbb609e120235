/* The parts of `tenshm train`. */
#pragma once

#include "tenshm.h"

/* The command line. */
struct train_request {
    /* The handles in `options` are NULL until train.c opens the objects that are named below. */
    struct tenshm_train_options options;
    const char *dataset, *test, *init, *metrics;
    bool json;
};

void train_parse(int argc, char **argv, struct train_request *request);
void train_request_free(struct train_request *request);

/* What the ring of metrics last said about a trial. */
struct train_row {
    double epochs; /* It includes the fraction of the epoch that is under way. */
    struct tenshm_score train;
};

/* The progress table, or the JSON lines. */
struct train_report {
    const struct train_request *request;
    const struct tenshm_trial *trials;
    size_t count;
    struct train_row *rows;
    bool live;    /* The table is redrawn in place, on a terminal. */
    size_t drawn; /* How many lines of the live table are on the screen. */
    double started;
};

int train_report_start(struct train_report *report, const struct train_request *request,
                       const struct tenshm_trainer *trainer);

/* Take every message that is waiting in the ring of metrics, and show it. */
int train_report_update(struct train_report *report);

/* Show each trial's last whole epoch. */
int train_report_end(struct train_report *report);

void train_report_free(struct train_report *report);
