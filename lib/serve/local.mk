libtenshm_la_SOURCES += \
	lib/serve/batch.c \
	lib/serve/client.c \
	lib/serve/connection.c \
	lib/serve/dataset-cache.c \
	lib/serve/loop.c \
	lib/serve/regions.c \
	lib/serve/request.c \
	lib/serve/server.c \
	lib/serve/wire.c
