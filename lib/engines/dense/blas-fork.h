/*
 * OpenBLAS stops its threads at every fork(), and hangs if a product is running then. So a module
 * that links it makes its products between these two calls, and forks wait their turn.
 */
#pragma once

void tsm_blas_enter(void);
void tsm_blas_leave(void);
