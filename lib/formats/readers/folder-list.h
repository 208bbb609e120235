/* Finds the files of a folder, and what they are together: a model, shards, or just files. */
#pragma once

#include "formats/catalog.h"

/* Paths from the folder down. A zeroed list is empty. */
struct tsm_path_list {
    TSM_LIST(char *) paths;
};

void tsm_path_list_free(struct tsm_path_list *list);

/* List the files in and below the open folder `fd`, but no hidden ones, in the order of bytes. */
int tsm_folder_list(int fd, struct tsm_progress_counter *counter, struct tsm_path_list *out);

/* If the folder is a Hugging Face model's, give the name of its weights or their index. Else NULL.
 */
const char *tsm_folder_model(int fd);

/*
 * If the files are shards, leave only those in `list`, in the order of their numbers, and return 1.
 * Return 0 for other files, and fail if joining them would be a guess.
 */
int tsm_folder_select_shards(struct tsm_path_list *list);
