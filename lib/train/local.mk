libtenshm_la_SOURCES += \
	lib/train/examples.c \
	lib/train/metrics.c \
	lib/train/plan.c \
	lib/train/settings.c \
	lib/train/snapshot.c \
	lib/train/sweep-folder.c \
	lib/train/trainer.c \
	lib/train/trial-weights.c

if HAVE_OPENBLAS
pkglib_LTLIBRARIES += tenshm-train-openblas.la
endif
tenshm_train_openblas_la_SOURCES = \
	lib/engines/dense/blas-fork.c \
	lib/train/cpu/openblas.c \
	lib/train/cpu/step.c
# These flags let square roots and conditionals become vector instructions. They change no result.
tenshm_train_openblas_la_CFLAGS = $(vector_cflags) -fno-math-errno -fno-trapping-math
tenshm_train_openblas_la_LIBADD = libtenshm.la libcommon.la $(OPENBLAS_LIBS) -lm
tenshm_train_openblas_la_LDFLAGS = $(module_ldflags)

if HAVE_CUDA
pkglib_LTLIBRARIES += tenshm-train-cublas.la
endif
tenshm_train_cublas_la_SOURCES = \
	lib/cuda/kernel-loader.c \
	lib/train/gpu/launch.c \
	lib/train/gpu/module.c
tenshm_train_cublas_la_LIBADD = libtenshm.la $(CUDA_LIBS) $(CUBLAS_LIBS)
tenshm_train_cublas_la_LDFLAGS = $(module_ldflags)

fatbins += lib/train/gpu/kernels.fatbin
lib/train/gpu/launch.lo: lib/train/gpu/kernels.fatbin
