/* A trainer's handle, and the parts that trainer.c drives. */
#pragma once

#include <jansson.h>

#include "core/error.h"
#include "data/dataset/dataset.h"
#include "engines/dense/model.h"
#include "train/plan.h"

/* The training or the test set. */
struct tsm_split {
    struct tenshm_dataset *dataset;
    const struct tenshm_array *inputs, *labels;
    struct tenshm_dataset *copy; /* Of those arrays, on the GPU. May be NULL. */
    struct tsm_examples examples;
    uint64_t classes; /* The largest label, plus one. */
};

/* What a trial has seen since some moment. */
struct tsm_accumulator {
    struct tsm_score_sum *score_sums; /* Each trial's. */
    uint64_t rows;
};

/* What every team's model has in common. */
struct tsm_frame {
    uint32_t inputs, outputs;
    enum tsm_activation between, last;
    double input_scale;
};

struct tenshm_trainer {
    int device;
    uint64_t epochs, report_steps;
    struct tenshm_ring *metrics;
    struct tsm_split train, test;

    struct tsm_frame frame;
    struct tsm_train_plan plan;
    struct tenshm_trial *trials;
    uint64_t *widths; /* What the trials' `hidden` point into. */
    json_t *settings;

    const struct tsm_train_backend *backend;
    void *backend_state;

    /* Every trial's last whole epoch, on the host. It is the content of resume.safetensors. */
    struct tenshm_dataset *snapshot;
    float **kept;                      /* Each trial's state in it. */
    bool torn;                         /* A failure left it between two epochs. */
    struct tenshm_weights **published; /* Each trial's. May be NULL. */

    char *out;
    int out_fd; /* Holds the folder's lock. */
    pid_t owner;
    bool unsaved;
    bool replacing; /* The folder still holds an earlier sweep. */
    int64_t saved_at, save_takes;

    uint64_t epoch, step; /* How many are done. */
    uint64_t pace;        /* Steps in a stretch. */
    double seconds;       /* Of this epoch's steps. */
    struct tsm_score_sum *range_sums;
    struct tsm_accumulator trained, tested; /* In this epoch. */
    struct tsm_accumulator unreported;
    int failure;
};

#define TSM_SETTINGS_NOTE "sweep"
#define TSM_ID_NOTE "sweep_id"
#define TSM_TORN_MESSAGE                                                                           \
    "the GPU failed while the weights were leaving it; resume from the last save"

/* examples.c: check a dataset's arrays; then, once the device has its trials, let it read them. */
int tsm_split_read(struct tsm_split *split, struct tenshm_dataset *dataset,
                   const struct tenshm_train_options *options);
int tsm_split_place(struct tsm_split *split, int device, bool stream, double input_scale);

/* sweep.c: turn the options into a plan and trials. `init` has no layers if there is none. */
int tsm_sweep_plan(struct tenshm_trainer *trainer, const struct tenshm_train_options *options,
                   const struct tsm_model *init);
uint64_t tsm_sweep_size(const struct tenshm_train_options *options);
const struct tsm_network *tsm_sweep_network(const struct tenshm_trainer *trainer, size_t trial);
void tsm_sweep_free(struct tenshm_trainer *trainer);

/* settings.c */
int tsm_settings_make(struct tenshm_trainer *trainer, const struct tenshm_train_options *options,
                      const struct tsm_model *init);
/* -ESTALE if the snapshot is of another sweep. */
int tsm_settings_compare(const struct tenshm_trainer *trainer, const struct tenshm_dataset *init);

/* snapshot.c: make one of initial weights, or go on from one that was loaded. */
int tsm_snapshot_create(struct tenshm_trainer *trainer, const struct tsm_model *init);
int tsm_snapshot_adopt(struct tenshm_trainer *trainer);
/* Copy every trial's state to the device; copy back that of those that have not diverged. */
int tsm_snapshot_restore(const struct tenshm_trainer *trainer);
int tsm_snapshot_take(struct tenshm_trainer *trainer);
/* Bring its record of the trials up to date. */
void tsm_snapshot_record(const struct tenshm_trainer *trainer);

/* results.c: publish every trial for the first time; publish one again. */
int tsm_results_open(struct tenshm_trainer *trainer, const struct tenshm_train_options *options);
int tsm_results_publish(const struct tenshm_trainer *trainer, size_t trial);

/* folder.c: lock it, and load the snapshot if there is one to resume from. */
int tsm_folder_open(struct tenshm_trainer *trainer, const struct tenshm_train_options *options);
int tsm_folder_save_if_due(struct tenshm_trainer *trainer);
void tsm_folder_close(struct tenshm_trainer *trainer);

/* metrics.c */
struct tenshm_score tsm_accumulator_score(const struct tenshm_trainer *trainer,
                                          const struct tsm_accumulator *accumulator, size_t trial);
int tsm_report_steps(const struct tenshm_trainer *trainer, size_t trial);
int tsm_report_epoch(const struct tenshm_trainer *trainer, size_t trial);
int tsm_report_divergence(const struct tenshm_trainer *trainer, size_t trial);
