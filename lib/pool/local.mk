libtenshm_la_SOURCES += \
	lib/pool/launch.c \
	lib/pool/pool.c \
	lib/pool/supervisor.c

helper_PROGRAMS += tenshm-spawner
tenshm_spawner_SOURCES = lib/pool/spawner.c lib/pool/supervisor.c
tenshm_spawner_CFLAGS = $(AM_CFLAGS)
tenshm_spawner_LDADD = libcore.la libcommon.la
tenshm_spawner_LDFLAGS = $(installed_ldflags)
