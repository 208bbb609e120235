/* What `--device auto` means. */
#pragma once

/*
 * Replace TENSHM_AUTO with a real device, and tell the user which. Any other device is only
 * checked. This starts the CUDA driver, so a child that is forked afterwards cannot use the GPU.
 */
int cli_choose_device(int *device);

/*
 * The same, for the device that is to store arrays. TENSHM_AUTO passes over a GPU that cannot share
 * its memory between processes.
 */
int cli_choose_memory(int *device);
