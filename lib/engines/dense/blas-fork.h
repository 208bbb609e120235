/*
 * OpenBLAS stops its threads at every fork(), and hangs if a matrix product is running at that
 * time. So a module that links OpenBLAS calls it only between these two functions, and fork() waits
 * until no thread is between them.
 */
#pragma once

void tsm_blas_enter(void);
void tsm_blas_leave(void);
